//! Models whose experts have types of their own, as the engine's quantiser makes them.

use berth_store::ModelFiles;
use berth_test_models::{Spec, TensorType};
use berth_tests::{Daemon, GRANITE, I_QUANTS, Types, real_model_in};
use tempfile::tempdir;

/// Those of the first layer's gate, up and down experts.
fn expert_types(files: &ModelFiles) -> [TensorType; 3] {
    ["gate", "up", "down"].map(|matrix| {
        let name = format!("blk.0.ffn_{matrix}_exps.weight");
        files.tensor(&name).unwrap().kind
    })
}

#[test]
fn the_generator_gives_uneven_experts_the_types_that_the_quantiser_does() {
    let folder = tempdir().unwrap();
    let unquantised = Spec {
        layers: 1,
        ffn: 32,
        experts: 2,
        weights: TensorType::F32,
        ..Spec::moe()
    };
    let (source, output) = (
        unquantised.write(folder.path().join("f32.gguf")),
        folder.path().join("mix.gguf"),
    );
    for mix in [
        "IQ2_XXS/Q3_K/IQ4_XS",
        "Q4_0/Q2_K",
        "BF16/Q4_K",
        "Q5_1/Q5_K",
        "Q4_K/Q6_K",
    ] {
        let mix = mix.parse().unwrap();
        Types::Experts(mix).quantize(&source, &output);
        let generated = Spec {
            expert_weights: Some(mix),
            ..unquantised.clone()
        };
        let generated = generated.write(folder.path().join("generated.gguf"));
        let [made, generated] =
            [&output, &generated].map(|path| expert_types(&ModelFiles::open(path).unwrap()));
        assert_eq!(made, generated);
        assert!(
            made[..2] == [mix.gate, mix.up] && made[2] != mix.down,
            "{made:?}"
        );
    }
}

#[test]
#[ignore = "needs Granite"]
fn granite_with_i_quant_experts_answers_in_ctl_chat() {
    use TensorType::{IQ3_S, IQ4_XS};
    let path = real_model_in(GRANITE, I_QUANTS);
    assert_eq!(
        expert_types(&ModelFiles::open(&path).unwrap()),
        [IQ3_S, IQ3_S, IQ4_XS]
    );
    let daemon = Daemon::start(&format!("models.g = {{ path = {path:?}, context = 512 }}"));
    let question = "What is the capital of France?";
    let answer = daemon
        .ctl(&[
            "chat",
            "g",
            "--temperature",
            "0",
            "--max-tokens",
            "24",
            question,
        ])
        .success();
    assert!(answer.contains("Paris"), "{answer}");
}
