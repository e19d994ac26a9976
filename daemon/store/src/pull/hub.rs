//! A repository on the Hugging Face hub, at one commit.

use std::thread;
use std::time::Duration;

use berth_api::HubEnv;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::error::{PullError, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const PROXIES: [&str; 3] = ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"];
const MAX_REDIRECTS: usize = 10;
const MAX_PAGES: usize = 100;
/// The waits between tries, in milliseconds.
const BACK_OFF: [u64; 3] = [200, 800, 3000];
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

pub fn check_repo_name(name: &str) -> Result<()> {
    let good = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    match name.split_once('/') {
        Some((owner, model)) if good(owner) && good(model) => Ok(()),
        _ => Err(PullError::BadRepo(name.to_owned())),
    }
}

/// An entry of the hub's listing.
#[derive(Clone, Debug, Deserialize)]
pub struct RemoteFile {
    pub path: String,
    #[serde(rename = "size", default)]
    pub bytes: u64,
    #[serde(rename = "type")]
    kind: String,
    /// Git's SHA-1 of the file, unless it is a large one.
    pub oid: String,
    pub lfs: Option<LargeFile>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct LargeFile {
    /// SHA-256.
    pub oid: String,
}

impl RemoteFile {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Stands for this path with this content, and is safe as a file name whatever the hub sent.
    pub fn key(&self) -> String {
        let checksum = self.lfs.as_ref().map_or(&self.oid, |large| &large.oid);
        format!(
            "{:.32x}",
            Sha256::digest(format!("{checksum} {}", self.path))
        )
    }
}

pub struct Repo {
    hub: Hub,
    pub name: String,
    /// Every request names this commit, so that a push during a pull cannot mix two models.
    pub revision: String,
    pub files: Vec<RemoteFile>,
}

impl Repo {
    pub fn open(name: &str, caller: &HubEnv, own: &HubEnv) -> Result<Self> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let hub = Hub::new(caller, own)?;
        let api = format!("{}/api/models/{name}", hub.endpoint);
        let (Info { sha }, _) = hub.json(&format!("{api}/revision/main"), name)?;
        let revision = utf8_percent_encode(&sha, NON_ALPHANUMERIC).to_string();

        let mut files = Vec::new();
        let mut page = format!("{api}/tree/{revision}?recursive=true");
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<RemoteFile>, _) = hub.json(&page, name)?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file"));
            let Some(next) = next else {
                return Ok(Self {
                    hub,
                    name: name.to_owned(),
                    revision,
                    files,
                });
            };
            page = next;
        }
        Err(hub.bad_answer(name, format!("a listing of over {MAX_PAGES} pages")))
    }

    pub fn file(&self, path: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.path == path)
    }

    /// Asks for a file from a byte on. Returns where the body really starts: there, or at 0.
    pub fn get(&self, file: &RemoteFile, from: u64) -> Result<(u64, Body)> {
        let (hub, path) = (&self.hub, utf8_percent_encode(&file.path, IN_PATH));
        let url = format!(
            "{}/{}/resolve/{}/{path}",
            hub.endpoint, self.name, self.revision
        );
        let what = self.describe(file);
        let response = hub.get(&url, from, &what)?;
        let range = header(&response, "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.starts_with(&format!("bytes {from}-")) => Ok((from, response.into_body())),
            status => Err(hub.bad_answer(&what, format!("HTTP {status} with the range {range:?}"))),
        }
    }

    pub fn broke_off(&self, file: &RemoteFile, cause: impl ToString) -> PullError {
        network(&self.hub.origin, &self.describe(file), cause)
    }

    fn describe(&self, file: &RemoteFile) -> String {
        format!("{:?} of {}", file.path, self.name)
    }
}

/// Tries again after a failure of the network.
pub fn with_retries<T>(mut fetch: impl FnMut() -> Result<T>) -> Result<T> {
    for wait in BACK_OFF {
        match fetch() {
            Err(PullError::Network { .. }) => thread::sleep(Duration::from_millis(wait)),
            outcome => return outcome,
        }
    }
    fetch()
}

struct Hub {
    agent: Agent,
    /// Without a closing slash.
    endpoint: String,
    origin: String,
    authorization: Option<HeaderValue>,
    proxies: HubEnv,
}

impl Hub {
    /// A token and the endpoint that it is for come from the same side, so that neither the
    /// caller's token nor the daemon's goes to a host that the other chose.
    fn new(caller: &HubEnv, own: &HubEnv) -> Result<Self> {
        let side = |names: &[&str]| {
            if names.iter().any(|name| caller.get(name).is_some()) {
                caller
            } else {
                own
            }
        };
        let access = side(&["HF_TOKEN", "HF_ENDPOINT"]);
        let endpoint = access
            .get("HF_ENDPOINT")
            .unwrap_or(DEFAULT_ENDPOINT)
            .trim_end_matches('/')
            .to_owned();
        let origin = endpoint.parse().ok().and_then(|uri| origin(&uri));
        let origin = origin.ok_or(PullError::BadVariable(
            "HF_ENDPOINT",
            "an address such as https://huggingface.co",
        ))?;
        let authorization = access
            .get("HF_TOKEN")
            .map(|token| format!("Bearer {token}").parse())
            .transpose();
        let authorization =
            authorization.map_err(|_| PullError::BadVariable("HF_TOKEN", "one line of text"))?;
        let config = Agent::config_builder()
            .tls_config(
                TlsConfig::builder()
                    .root_certs(RootCerts::PlatformVerifier)
                    .build(),
            )
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(Duration::from_secs(60)));
        Ok(Self {
            agent: config.build().into(),
            endpoint,
            origin,
            authorization,
            proxies: side(&PROXIES).clone(),
        })
    }

    /// The body, and the address of the next page.
    fn json<T: DeserializeOwned>(&self, url: &str, what: &str) -> Result<(T, Option<String>)> {
        with_retries(|| {
            let mut response = self.get(url, 0, what)?;
            let mut links = header(&response, "link").unwrap_or_default().split('<');
            let next = links
                .find(|link| link.contains("rel=\"next\""))
                .and_then(|link| link.split_once('>'));
            let next = next.map(|(url, _)| url.to_owned());
            let body = response
                .body_mut()
                .read_to_vec()
                .map_err(|cause| network(&self.origin, what, cause))?;
            Ok((
                serde_json::from_slice(&body).map_err(|cause| self.bad_answer(what, cause))?,
                next,
            ))
        })
    }

    /// Follows redirects here, as the token and the proxy are decided anew for each address.
    fn get(&self, url: &str, from: u64, what: &str) -> Result<Response<Body>> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let parsed = url.parse().ok().and_then(|uri| Some((origin(&uri)?, uri)));
            let (host, uri) =
                parsed.ok_or_else(|| self.bad_answer(what, "a link that is not a web address"))?;
            if self.origin.starts_with("https:") && !host.starts_with("https:") {
                return Err(
                    self.bad_answer(what, format!("a link to {host}, which is not encrypted"))
                );
            }
            let mut request = self
                .agent
                .get(&uri)
                .config()
                .proxy(self.proxy(&uri)?)
                .build();
            if let Some(authorization) = self.authorization.as_ref().filter(|_| host == self.origin)
            {
                request = request.header("authorization", authorization);
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            let response = request
                .call()
                .map_err(|cause| network(&host, what, cause))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..=299, _) => return Ok(response),
                (300..=399, Some(path)) if path.starts_with('/') => url = format!("{host}{path}"),
                (300..=399, Some(location)) => url = location.to_owned(),
                (status @ (401 | 403 | 404), _) => {
                    return Err(PullError::Refused {
                        host,
                        what: what.to_owned(),
                        status,
                    });
                }
                _ => return Err(network(&host, what, format!("HTTP {}", response.status()))),
            }
        }
        Err(self.bad_answer(what, "endless redirects"))
    }

    fn proxy(&self, uri: &Uri) -> Result<Option<Proxy>> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let host = format!(".{}", host.to_lowercase());
        let covers = |entry: &str| {
            let domain = entry.trim_start_matches(['*', '.']).to_lowercase();
            entry == "*" || (!domain.is_empty() && host.ends_with(&format!(".{domain}")))
        };
        let exempt = self.proxies.get("NO_PROXY").unwrap_or_default();
        if exempt.split(',').map(str::trim).any(covers) {
            return Ok(None);
        }
        let of_scheme = if uri.scheme_str() == Some("https") {
            "HTTPS_PROXY"
        } else {
            "HTTP_PROXY"
        };
        let chosen = [of_scheme, "ALL_PROXY"]
            .into_iter()
            .find_map(|name| Some((name, self.proxies.get(name)?)));
        let parse = |(name, url)| {
            Proxy::new(url)
                .map_err(|_| PullError::BadVariable(name, "an address such as http://proxy:3128"))
        };
        chosen.map(parse).transpose()
    }

    fn bad_answer(&self, what: &str, cause: impl ToString) -> PullError {
        PullError::BadAnswer {
            host: self.origin.clone(),
            what: what.to_owned(),
            cause: cause.to_string(),
        }
    }
}

fn network(host: &str, what: &str, cause: impl ToString) -> PullError {
    PullError::Network {
        host: host.to_owned(),
        what: what.to_owned(),
        cause: cause.to_string(),
    }
}

/// Scheme, host and port, without any password.
fn origin(uri: &Uri) -> Option<String> {
    let scheme = uri
        .scheme_str()
        .filter(|scheme| ["http", "https"].contains(scheme))?;
    let port = uri
        .port_u16()
        .map(|port| format!(":{port}"))
        .unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_lowercase()))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
