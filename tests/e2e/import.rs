//! Imports of two tiny repositories that transformers wrote, changed in one way at a time.

use berth_store::ModelFiles;
use berth_store::gguf::{TensorType, Value as Gguf};
use berth_tests::hub::Hub;
use serde_json::{Value, json};

use crate::pull::{Setup, assert_fails, model};

pub fn tiny(name: &str) -> Hub {
    Hub::of_folder(format!("{}/data/{name}", env!("CARGO_MANIFEST_DIR")))
}

/// `place` is a file's name without `.json`, and then a JSON pointer.
fn edited(name: &str, edits: &[(&str, Value)]) -> Setup {
    let hub = tiny(name);
    for (place, value) in edits {
        let mut keys = place.split('/');
        let file = format!("{}.json", keys.next().unwrap());
        let mut json: Value = serde_json::from_slice(&hub.state().files[&file]).unwrap();
        *keys.fold(&mut json, |json, key| match key.parse::<usize>() {
            Ok(index) => &mut json[index],
            Err(_) => &mut json[key],
        }) = value.clone();
        hub.put(&file, json.to_string());
    }
    Setup::new(hub)
}

fn imported(setup: &Setup, quant: &str) -> ModelFiles {
    ModelFiles::open(setup.pull(quant).unwrap().path).unwrap()
}

#[track_caller]
fn assert_refused(setup: &Setup, words: &str) {
    let error = setup.pull(":F16").unwrap_err();
    assert!(
        error.contains(words) && error.contains("Pull a GGUF repository"),
        "{error}"
    );
    assert!(setup.store.list().is_empty());
}

#[test]
fn what_it_would_get_wrong_is_refused_before_the_weights_are_fetched() {
    let closing = json!([{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<end>"}}]);
    for (place, value, words) in [
        ("config/model_type", json!("qwen3_moe"), "qwen3_moe"),
        (
            "config/architectures",
            json!(["LlamaForSequenceClassification"]),
            "SequenceClassification",
        ),
        (
            "config/auto_map",
            json!({"AutoModel": "own.Model"}),
            "auto_map",
        ),
        ("config/hidden_act", json!("gelu"), "hidden_act = \"gelu\""),
        (
            "config/quantization_config",
            json!({"quant_method": "awq"}),
            "awq",
        ),
        ("config/sliding_window", json!(4096), "sliding_window"),
        (
            "config/partial_rotary_factor",
            json!(0.5),
            "partial_rotary_factor",
        ),
        ("config/rope_parameters/rope_type", json!("yarn"), "yarn"),
        (
            "config/rope_scaling",
            json!({"type": "dynamic", "factor": 2}),
            "dynamic",
        ),
        (
            "config/num_attention_heads",
            json!(0),
            "num_attention_heads = 0",
        ),
        ("config/num_key_value_heads", json!(3), "3 key-value heads"),
        ("config/hidden_size", json!(null), "has no hidden_size"),
        ("config/vocab_size", json!(299), "past the vocab_size"),
        (
            "generation_config/eos_token_id",
            json!([1, 2, 3]),
            "eos_token_id",
        ),
        ("tokenizer/model/type", json!("Unigram"), "Unigram"),
        (
            "tokenizer/model/byte_fallback",
            json!(true),
            "byte_fallback",
        ),
        ("tokenizer/model/dropout", json!(0.1), "dropout"),
        (
            "tokenizer/model/end_of_word_suffix",
            json!("</w>"),
            "end_of_word_suffix",
        ),
        ("tokenizer/normalizer", json!({"type": "NFC"}), "NFC"),
        (
            "tokenizer/decoder",
            json!({"type": "Metaspace"}),
            "Metaspace",
        ),
        (
            "tokenizer/pre_tokenizer/pretokenizers/0/pattern/Regex",
            json!(r"\w+"),
            "pre_tokenizer",
        ),
        (
            "tokenizer/pre_tokenizer/pretokenizers/1/add_prefix_space",
            json!(true),
            "pre_tokenizer",
        ),
        (
            "tokenizer/pre_tokenizer",
            json!({"type": "ByteLevel", "add_prefix_space": false}),
            "ignore_merges",
        ),
        (
            "tokenizer/post_processor/processors/1/single",
            closing,
            "post_processor",
        ),
        ("tokenizer/added_tokens/0/lstrip", json!(true), "lstrip"),
        ("tokenizer/added_tokens/0/id", json!(5), "given twice"),
        (
            "tokenizer_config/add_eos_token",
            json!(true),
            "add_eos_token",
        ),
        (
            "tokenizer_config/add_bos_token",
            json!(false),
            "add_bos_token",
        ),
        (
            "model.safetensors.index/weight_map/extra",
            json!("absent.safetensors"),
            "no absent.safetensors",
        ),
    ] {
        let setup = edited("tiny-llama", &[(place, value)]);
        assert_refused(&setup, words);
        assert!(
            setup.hub.downloads(".safetensors").is_empty() && setup.files().is_empty(),
            "{place}"
        );
    }
}

#[test]
fn weights_that_disagree_with_the_config_are_refused() {
    for (name, place, value, words) in [
        (
            "tiny-llama",
            "config/mlp_bias",
            json!(false),
            "mlp.down_proj.bias",
        ),
        (
            "tiny-llama",
            "config/tie_word_embeddings",
            json!(true),
            "lm_head.weight differs",
        ),
        (
            "tiny-granite",
            "config/tie_word_embeddings",
            json!(false),
            "lacks the tensor lm_head.weight",
        ),
        (
            "tiny-granite",
            "config/num_local_experts",
            json!(8),
            "has the shape [4, 32]",
        ),
    ] {
        assert_refused(&edited(name, &[(place, value)]), words);
    }
    let setup = Setup::new(tiny("tiny-granite"));
    setup
        .hub
        .state()
        .files
        .get_mut("model.safetensors")
        .unwrap()
        .pop();
    assert_refused(&setup, "\"model.safetensors\" is damaged");
}

#[test]
fn a_value_too_large_for_f16_is_refused_and_bf16_needs_no_second_download() {
    let setup = Setup::new(tiny("tiny-llama"));
    let name = "model-00001-of-00003.safetensors";
    let mut bytes = setup.hub.state().files[name].clone();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    // 131,072 as BF16.
    bytes[data..][..2].copy_from_slice(&[0, 0x48]);
    setup.hub.put(name, bytes);
    assert_refused(&setup, "values that F16 cannot hold");
    assert_eq!(
        imported(&setup, ":bf16")
            .tensor("output.weight")
            .unwrap()
            .kind,
        TensorType::BF16
    );
    assert_eq!(setup.hub.downloads(&format!("/cache/{name}")), [0]);
}

#[test]
fn the_older_layout_of_a_repository_gives_the_same_file() {
    let newer = Setup::new(tiny("tiny-granite"));
    let template =
        String::from_utf8(newer.hub.state().files["chat_template.jinja"].clone()).unwrap();
    let older = edited(
        "tiny-granite",
        &[
            ("config/rope_parameters", json!(null)),
            ("config/rope_theta", json!(2000)),
            (
                "config/rope_scaling",
                json!({"type": "linear", "factor": 2}),
            ),
            (
                "tokenizer_config/chat_template",
                json!([{"name": "default", "template": template}]),
            ),
            ("tokenizer_config/eos_token", json!({"content": "<end>"})),
        ],
    );
    older.hub.state().files.remove("chat_template.jinja");
    assert_eq!(
        imported(&older, ":F16").content_key().unwrap(),
        imported(&newer, ":F16").content_key().unwrap()
    );
}

#[test]
fn stop_tokens_and_sampling_defaults_carry_over() {
    let setup = edited(
        "tiny-llama",
        &[("generation_config/temperature", json!(0.5))],
    );
    let model = imported(&setup, ":F32");
    let token = |key: &str| {
        model
            .metadata()
            .u64(&format!("tokenizer.ggml.{key}_token_id"))
    };
    assert_eq!(
        ["bos", "eos", "eot", "eom"].map(token),
        [Some(296), Some(297), Some(298), None]
    );
    assert_eq!(
        model.metadata().get("general.sampling.temp"),
        Some(&Gguf::F32(0.5))
    );
}

#[test]
fn a_failed_quantisation_keeps_the_download_alone() {
    let setup = Setup::new(tiny("tiny-granite"));
    assert_fails(setup.pull(""), "the engine failed");
    assert!(setup.files().len() == 1 && setup.store.list().is_empty());
}

#[test]
fn a_repository_with_both_gives_its_gguf_where_one_matches() {
    let setup = edited("tiny-llama", &[("config/model_type", json!("other"))]);
    setup.hub.put("tiny-Q8_0.gguf", model(0));
    assert_fails(setup.pull(":F16"), "with one of: Q8_0");
    assert_eq!(setup.pull("").unwrap().quant, "Q8_0");
}
