//! Pulls from a mock hub into a store.

use std::fs;
use std::path::{Path, PathBuf};

use berth_api::{HubEnv, PullProgress, PullRequest, StoredModel};
use berth_store::{ModelFiles, Quantizer, Store};
use berth_test_models::Spec;
use berth_tests::hub::{Fault, Hub, REPO};
use tempfile::{TempDir, tempdir};

/// Fails as the engine would on a full disk, with half a file written.
struct FailingEngine;

impl Quantizer for FailingEngine {
    fn check(&self, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn quantize(&self, _: &Path, output: &Path, _: &str) -> Result<(), String> {
        fs::write(output, "half").unwrap();
        Err("the engine failed".into())
    }
}

fn env(variables: &[(&str, &str)]) -> HubEnv {
    HubEnv::read(|name| {
        variables
            .iter()
            .find(|(key, _)| *key == name)
            .map(|(_, value)| value.to_string())
    })
}

pub struct Setup {
    pub hub: Hub,
    pub store: Store,
    state: TempDir,
}

impl Setup {
    pub fn new(hub: Hub) -> Self {
        let state = tempdir().unwrap();
        Self {
            hub,
            store: Store::new(&state),
            state,
        }
    }

    fn with_model() -> Self {
        let setup = Self::new(Hub::empty());
        setup.hub.put("tiny-Q8_0.gguf", model(0));
        setup
    }

    fn request(&self, quant: &str, name: Option<&str>) -> PullRequest {
        PullRequest::new(
            &format!("{REPO}{quant}"),
            name.map(str::to_owned),
            env(&[("HF_ENDPOINT", &self.hub.url)]),
        )
    }

    fn run(
        &self,
        request: &PullRequest,
        own: &HubEnv,
        report: &mut dyn FnMut(PullProgress),
    ) -> Result<StoredModel, String> {
        berth_store::pull(&self.store, request, own, &FailingEngine, report)
            .map_err(|error| error.to_string())
    }

    fn send(&self, request: &PullRequest) -> Result<StoredModel, String> {
        self.run(request, &HubEnv::default(), &mut drop)
    }

    /// `quant` is empty, or begins with its colon.
    pub fn pull(&self, quant: &str) -> Result<StoredModel, String> {
        self.send(&self.request(quant, None))
    }

    fn pull_with(&self, variables: &[(&str, &str)]) -> Result<StoredModel, String> {
        let env = env(&[variables, &[("HF_ENDPOINT", &self.hub.url)]].concat());
        self.send(&PullRequest {
            env,
            ..self.request("", None)
        })
    }

    fn listed(&self) -> Vec<StoredModel> {
        self.store.list().into_iter().map(Result::unwrap).collect()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        fn under(path: PathBuf) -> Vec<PathBuf> {
            match fs::read_dir(&path) {
                Ok(entries) => entries
                    .flat_map(|entry| under(entry.unwrap().path()))
                    .collect(),
                Err(_) => vec![path],
            }
        }
        under(self.state.path().to_owned())
    }

    #[track_caller]
    fn assert_holds(&self, bytes: &[u8]) {
        let [model] = &self.listed()[..] else {
            panic!("not one model")
        };
        assert!(fs::read(&model.path).unwrap() == bytes);
    }
}

pub fn model(seed: u64) -> Vec<u8> {
    let folder = tempdir().unwrap();
    fs::read(
        Spec {
            seed,
            layers: 1,
            ..Spec::dense()
        }
        .write(folder.path().join("m")),
    )
    .unwrap()
}

#[track_caller]
pub fn assert_fails(outcome: Result<StoredModel, String>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.contains(words), "{error}");
}

#[test]
fn fetches_every_shard_of_the_chosen_quantisation_once() {
    let (setup, folder) = (Setup::with_model(), tempdir().unwrap());
    let source = ModelFiles::open(
        Spec {
            shards: 5,
            ..Spec::dense()
        }
        .write(folder.path().join("tiny #1-Q4_K_M.gguf")),
    )
    .unwrap();
    for shard in source.shards() {
        setup.hub.put(
            &format!("Q4_K_M/{}", shard.file_name().unwrap().display()),
            fs::read(shard).unwrap(),
        );
    }
    let mut steps = Vec::new();
    let stored = setup
        .run(&setup.request("", None), &HubEnv::default(), &mut |step| {
            steps.push(step)
        })
        .unwrap();
    assert_eq!(
        (&*stored.name, &*stored.quant, stored.bytes),
        ("tiny", "Q4_K_M", source.bytes())
    );
    assert_eq!(
        ModelFiles::open(&stored.path)
            .unwrap()
            .content_key()
            .unwrap(),
        source.content_key().unwrap()
    );
    assert_eq!(
        steps
            .iter()
            .filter(|step| step.done == step.total)
            .map(|step| step.done)
            .sum::<u64>(),
        stored.bytes
    );
    assert_eq!(setup.files().len(), 6);

    assert_eq!(setup.pull(":q4_k_m").unwrap(), stored);
    assert_eq!(
        setup.hub.downloads("00001-of-00005.gguf").len(),
        2,
        "one redirect and one download"
    );
    assert_eq!(setup.listed(), [stored]);
    setup.store.remove("tiny").unwrap();
    assert!(setup.files().is_empty() && setup.listed().is_empty());
}

#[test]
fn goes_on_after_breaks_for_as_long_as_it_gets_further() {
    let setup = Setup::with_model();
    setup.hub.state().faults.extend(
        [Fault::Cut(1000); 5]
            .into_iter()
            .chain([Fault::Status(503)]),
    );
    setup.pull("").unwrap();
    setup.assert_holds(&model(0));
    assert_eq!(
        setup.hub.downloads("/cache/tiny-Q8_0.gguf"),
        [0, 1000, 2000, 3000, 4000, 5000, 5000]
    );
}

#[test]
fn a_later_pull_resumes_and_distrusts_what_it_finds() {
    type Meddle = fn(&Setup, &Path);
    let cases: [(Meddle, u64, &[usize]); 4] = [
        (|_, _| {}, 0, &[5000]),
        (
            |setup, _| setup.hub.state().faults.push_back(Fault::IgnoreRange),
            0,
            &[5000],
        ),
        (|_, part| fs::write(part, [0; 5000]).unwrap(), 0, &[5000, 0]),
        (
            |setup, _| setup.hub.put("tiny-Q8_0.gguf", model(1)),
            1,
            &[0],
        ),
    ];
    for (meddle, seed, starts) in cases {
        let setup = Setup::with_model();
        setup
            .hub
            .state()
            .faults
            .extend([Fault::Cut(5000), Fault::Status(403)]);
        assert_fails(setup.pull(""), "HTTP 403");
        let [part] = &setup.files()[..] else {
            panic!("not one file")
        };
        assert!(part.extension().is_none() && setup.listed().is_empty());

        meddle(&setup, part);
        setup.pull("").unwrap();
        setup.assert_holds(&model(seed));
        assert_eq!(setup.hub.downloads("/cache/tiny-Q8_0.gguf")[2..], *starts);
    }
}

#[test]
fn the_old_model_stays_until_a_new_one_is_whole() {
    let setup = Setup::with_model();
    let old = setup.pull("").unwrap();
    setup.hub.put("tiny-Q8_0.gguf", model(1));
    setup.hub.state().faults.push_back(Fault::FlipBit);
    assert_fails(setup.pull(""), "checksum");
    setup.hub.put("tiny-Q8_0.gguf", &model(1)[..100_000]);
    assert_fails(setup.pull(""), "tiny-Q8_0.gguf is cut off");
    setup.assert_holds(&model(0));
    assert_eq!(setup.files().len(), 2);

    setup.hub.put("tiny-Q8_0.gguf", model(1));
    assert_ne!(setup.pull("").unwrap().path, old.path);
    setup.assert_holds(&model(1));
    setup.store.remove_old("tiny", &[]).unwrap();
    assert_eq!(setup.files().len(), 2);
}

#[test]
fn another_model_is_replaced_only_by_name() {
    let setup = Setup::with_model();
    setup.hub.put("tiny-F16.gguf", model(1));
    setup.pull(":Q8_0").unwrap();
    assert_fails(setup.pull(":F16"), "tiny already names acme/Tiny-GGUF:Q8_0");
    setup.assert_holds(&model(0));
    setup.send(&setup.request(":F16", Some("tiny"))).unwrap();
    setup.assert_holds(&model(1));
}

#[test]
fn a_name_is_pulled_by_one_at_a_time() {
    let setup = Setup::with_model();
    let mut reports = 0;
    let mut meanwhile = |_| {
        reports += 1;
        assert_fails(setup.pull(""), "tiny is being pulled");
        assert!(
            setup
                .store
                .remove("tiny")
                .unwrap_err()
                .to_string()
                .contains("is being pulled")
        );
        setup.send(&setup.request("", Some("other"))).unwrap();
    };
    setup
        .run(&setup.request("", None), &HubEnv::default(), &mut meanwhile)
        .unwrap();
    assert!(reports > 0 && setup.listed().len() == 2);
}

#[test]
fn the_token_goes_to_its_endpoint_alone() {
    let (setup, storage) = (Setup::with_model(), Hub::empty());
    storage.put("tiny-Q8_0.gguf", model(0));
    setup.hub.state().redirect = Some(storage.url.clone());
    setup.hub.state().token = Some("secret".into());

    // The daemon's own token is not for an endpoint that the caller chose.
    let own = env(&[("HF_TOKEN", "secret"), ("HF_ENDPOINT", &storage.url)]);
    assert_fails(
        setup.run(&setup.request("", None), &own, &mut drop),
        "set HF_TOKEN",
    );

    setup.pull_with(&[("HF_TOKEN", "secret\n")]).unwrap();
    let seen = storage.state().seen.clone();
    assert!(
        seen.len() == 2 && seen.iter().all(|seen| seen.token.is_none()),
        "{seen:?}"
    );

    let own = env(&[
        ("HF_TOKEN", "secret"),
        ("HF_ENDPOINT", &format!("{}/", setup.hub.url)),
    ]);
    setup
        .run(
            &PullRequest::new(REPO, None, HubEnv::default()),
            &own,
            &mut drop,
        )
        .unwrap();
}

#[test]
fn proxies_are_used_unless_the_host_is_exempt() {
    let (setup, proxy) = (Setup::new(Hub::empty()), Hub::empty());
    proxy.put("tiny-Q8_0.gguf", model(0));
    for name in ["http_proxy", "ALL_PROXY"] {
        setup
            .pull_with(&[(name, &proxy.url), ("NO_PROXY", "27.0.0.1,")])
            .unwrap();
    }
    assert!(setup.hub.state().seen.is_empty());
    assert_fails(
        setup.pull_with(&[("HTTPS_PROXY", &proxy.url)]),
        "has no GGUF",
    );
    assert_fails(
        setup.pull_with(&[("ALL_PROXY", &proxy.url), ("no_proxy", "a.test, 127.0.0.1")]),
        "has no GGUF",
    );
}

#[test]
fn bad_requests_name_the_cause_and_leave_nothing() {
    let setup = Setup::with_model();
    for repo in ["tiny", "../tiny", "acme/..", "acme/a/b", "acme/a?b"] {
        assert_fails(
            setup.send(&PullRequest {
                repo: repo.into(),
                ..setup.request("", None)
            }),
            "is not a repository",
        );
    }
    for name in ["", "..", "../x", "a/b", "-f", "a b", "m.gguf"] {
        assert_fails(
            setup.send(&setup.request("", Some(name))),
            "cannot be a model's name",
        );
        assert!(setup.store.get(name).unwrap().is_none() && setup.store.remove(name).is_err());
    }
    assert_fails(
        setup.pull_with(&[("HF_ENDPOINT", "not an address")]),
        "HF_ENDPOINT must be",
    );
    assert_fails(setup.pull_with(&[("HF_TOKEN", "a\nb")]), "HF_TOKEN must be");
    assert_fails(
        setup.pull_with(&[("ALL_PROXY", "not an address")]),
        "ALL_PROXY must be",
    );
    assert!(setup.hub.state().seen.is_empty());
    assert_fails(
        setup.send(&PullRequest {
            repo: "acme/typo".into(),
            ..setup.request("", None)
        }),
        "acme/typo (HTTP 404)",
    );
    assert_fails(setup.pull(":Q5_K_M"), "with one of: Q8_0");
    assert_eq!(
        fs::read_dir(setup.state.path().join("models"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn the_store_reads_its_first_format_and_spares_what_is_not_its_own() {
    let setup = Setup::with_model();
    let write = |path: &str, text: &str| {
        let path = setup.state.path().join("models").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    };
    let first = r#"{"version": 1, "generation": 3, "first_shard": "m.gguf", "bytes": 9,
        "source": {"repo": "a/b", "revision": "c", "quant": "F16", "fingerprint": "d"}}"#;
    write("first/manifest.json", first);
    write("newer/manifest.json", r#"{"version": 2}"#);
    write("tiny/manifest.json", "{");
    let shard = write("first/files-3/m.gguf", "");
    let own = ["own.gguf", "mine/m.gguf", "first/notes.txt"].map(|path| write(path, ""));

    let listed = setup
        .store
        .list()
        .into_iter()
        .map(|model| model.map_err(|error| error.to_string()));
    let [first, newer, damaged] = listed.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(first.unwrap().path, shard);
    assert_fails(newer, "written by a newer berth");
    assert_fails(damaged, "tiny/manifest.json is damaged");
    setup.pull("").unwrap();

    assert!(setup.store.remove("mine").is_err());
    ["first", "newer", "tiny"]
        .iter()
        .for_each(|name| setup.store.remove(name).unwrap());
    assert!(setup.files().len() == own.len() && own.iter().all(|path| path.exists()));
}

#[test]
fn an_unfinished_download_outlasts_a_pull_of_another_type_under_its_name() {
    let setup = Setup::with_model();
    setup.hub.put("tiny-Q4_0.gguf", model(1));
    let cuts = [Fault::Cut(50_000)]
        .into_iter()
        .chain((0..20).map(|_| Fault::Cut(0)));
    setup.hub.state().faults.extend(cuts);
    setup.pull(":Q8_0").unwrap_err();
    setup.hub.state().faults.clear();
    setup.pull(":Q4_0").unwrap();
    setup.send(&setup.request(":Q8_0", Some("tiny"))).unwrap();
    setup.assert_holds(&model(0));
    assert_eq!(
        setup.hub.downloads("/cache/tiny-Q8_0.gguf").last(),
        Some(&50_000)
    );
}
