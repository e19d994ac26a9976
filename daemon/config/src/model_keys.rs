//! The keys of a model's table.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use berth_plan::{ContextLength, ContextSettings, KvType};
use berth_protocol::{HostKernels, ModelParts, ModelSpec, RequestDefaults, Sampling};
use serde::{Deserialize, Deserializer};

use super::clients;
use super::layers::Fault;
use super::policy_keys::{Heat, PolicyKeys};
use super::values::{Count, Number, Time, Whole, parsed};
use super::{Config, Hardware, LoadTrigger, ModelConfig, Pinning, Setup, Source, context_length};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [models.NAME]")]
pub struct ModelKeys {
    /// Without it, the table is for the pulled model of its name.
    pub path: Option<PathBuf>,
    pub policy: Option<String>,
    #[serde(default, deserialize_with = "context")]
    context: ContextLength,
    /// The engine has room for this many sequences.
    parallel: Option<Count<256>>,
    kv: Option<KvType>,
    /// CUDA's products by experts take no more on every card.
    batch: Option<Count<8192>>,
    /// ggml's limit.
    threads: Option<Count<512>>,
    kernels: Option<HostKernels>,
    mmap: Option<bool>,
    load: Option<LoadTrigger>,
    idle_unload: Option<Time>,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub chat_template: Option<String>,
    #[serde(default)]
    embed_token_ids: bool,
    temperature: Option<Number>,
    top_p: Option<Number>,
    top_k: Option<Whole>,
    min_p: Option<Number>,
    repeat_penalty: Option<Number>,
    presence_penalty: Option<Number>,
    frequency_penalty: Option<Number>,
}

fn context<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ContextLength, D::Error> {
    parsed(deserializer).map(context_length)
}

impl ModelKeys {
    pub fn resolve(
        &self,
        path: PathBuf,
        policy_keys: &PolicyKeys,
        hardware: &Hardware,
    ) -> ModelConfig {
        let default = ContextSettings::default();
        let mut policy = policy_keys.policy();
        ModelConfig {
            pinning: Pinning {
                limit: policy.pin.take(),
                register: policy_keys.register.unwrap_or(true),
                frozen: policy_keys.heat == Some(Heat::Frozen),
            },
            setup: Setup {
                spec: ModelSpec {
                    parts: ModelParts { main: path },
                    settings: ContextSettings {
                        context: self.context,
                        parallel: self.parallel.map_or(default.parallel, |count| count.0),
                        kv: self.kv.unwrap_or(default.kv),
                        batch: self.batch.map(|count| count.0),
                        mmap: self.mmap.unwrap_or(default.mmap),
                    },
                    threads: self.threads.map(|count| count.0),
                    kernels: self.kernels.unwrap_or_default(),
                },
                policy_name: self.policy.clone(),
                policy,
                hardware: hardware.clone(),
            },
            load: self.load.unwrap_or_default(),
            idle_unload: self.idle_unload.map(|time| time.0),
            defaults: Arc::default(),
        }
    }

    /// A step has to hold a token of each request.
    pub fn check_batch(&self, name: &str) -> Result<(), Fault> {
        let parallel = (self.parallel).map_or(ContextSettings::default().parallel, |count| count.0);
        match self.batch {
            Some(Count(batch)) if batch < parallel => Err(Fault::new(
                &["models", name, "batch"],
                format!("{batch} is less than `parallel`, which is {parallel}"),
            )),
            _ => Ok(()),
        }
    }

    pub fn request_defaults(&self, name: &str, source: &Source) -> Result<RequestDefaults, Fault> {
        let fault = |key, problem| Fault::new(&["models", name, key], problem);
        let within = |key, given: Option<Number>, range: RangeInclusive<f32>| match given {
            Some(Number(number)) if !range.contains(&number) => Err(fault(
                key,
                format!("{number} is not from {} to {}", range.start(), range.end()),
            )),
            _ => Ok(given.map(|number| number.0)),
        };
        let template = self
            .chat_template
            .as_ref()
            .map(|given| clients::template(given, source));
        Ok(RequestDefaults {
            template: template
                .transpose()
                .map_err(|problem| fault("chat_template", problem))?,
            embed_token_ids: self.embed_token_ids,
            sampling: Sampling {
                temperature: within("temperature", self.temperature, Sampling::TEMPERATURE)?,
                top_p: within("top_p", self.top_p, Sampling::SHARE)?,
                top_k: self.top_k.map(|count| count.0),
                min_p: within("min_p", self.min_p, Sampling::SHARE)?,
                repeat_penalty: within(
                    "repeat_penalty",
                    self.repeat_penalty,
                    Sampling::REPEAT_PENALTY,
                )?,
                presence_penalty: within(
                    "presence_penalty",
                    self.presence_penalty,
                    Sampling::PENALTY,
                )?,
                frequency_penalty: within(
                    "frequency_penalty",
                    self.frequency_penalty,
                    Sampling::PENALTY,
                )?,
                ..Sampling::default()
            },
        })
    }
}

impl Config {
    pub fn for_pulled(&self, name: &str, path: PathBuf) -> ModelConfig {
        let Some(mut model) = self.pulled.get(name).cloned() else {
            return self.defaults_for(path);
        };
        model.setup.spec.parts.main = path;
        model
    }

    /// The settings of a model that has no table in the config.
    pub fn defaults_for(&self, path: PathBuf) -> ModelConfig {
        ModelKeys::default().resolve(path, &PolicyKeys::default(), &self.hardware)
    }
}
