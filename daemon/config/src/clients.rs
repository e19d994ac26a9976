//! The keys that are about clients: who may come by TCP, and what their requests leave unsaid.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use subtle::ConstantTimeEq;

use super::Source;
use super::layers::Fault;

#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub address: SocketAddr,
    pub keys: ApiKeys,
}

#[derive(Clone, PartialEq)]
pub struct ApiKeys(Vec<String>);

impl Listen {
    pub(super) fn resolve(
        address: Option<&str>,
        key_file: Option<PathBuf>,
    ) -> Result<Option<Self>, Fault> {
        let Some(address) = address.map(str::trim) else {
            return Ok(None);
        };
        let address = address
            .replace("localhost:", "127.0.0.1:")
            .parse::<SocketAddr>();
        let address = address.ok().filter(|it| it.port() > 0).ok_or_else(|| {
            let problem = "give an IP address and a port: \"127.0.0.1:8080\" for this host alone, \
                           or \"0.0.0.0:8080\" for its network";
            Fault::new(&["listen"], problem)
        })?;
        let key_file = key_file.ok_or_else(|| {
            let problem = "any local user or web page can reach a port, so it needs `api_key_file`: \
                           a file with a key, such as `openssl rand -hex 32` prints";
            Fault::new(&["listen"], problem)
        })?;
        let keys =
            ApiKeys::read(&key_file).map_err(|problem| Fault::new(&["api_key_file"], problem))?;
        Ok(Some(Self { address, keys }))
    }
}

impl ApiKeys {
    /// No error quotes the file, as errors reach the log and `ctl status`.
    fn read(path: &Path) -> Result<Self, String> {
        let (text, mut keys) = (read_text(path)?, Vec::new());
        for (number, key) in (1..).zip(text.lines().map(str::trim)) {
            if key.is_empty() || key.starts_with('#') {
                continue;
            }
            if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(format!(
                    "{}:{number}: write one key a line, in ASCII and without spaces",
                    path.display()
                ));
            }
            keys.push(key.to_owned());
        }
        if keys.is_empty() {
            return Err(format!("{} holds no key. Write one a line", path.display()));
        }
        Ok(Self(keys))
    }

    pub fn admit(&self, offered: &[u8]) -> bool {
        self.0
            .iter()
            .any(|key| key.as_bytes().ct_eq(offered).into())
    }
}

impl fmt::Debug for ApiKeys {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} keys", self.0.len())
    }
}

fn is_jinja(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// The file that a `chat_template` names, unless it is the template itself.
pub(super) fn template_file(given: &str, source: &Source) -> Option<PathBuf> {
    (!is_jinja(given)).then(|| source.resolve(Path::new(given)))
}

pub(super) fn template(given: &str, source: &Source) -> Result<String, String> {
    let text = match template_file(given, source) {
        Some(file) => read_text(&file)
            .map_err(|cause| format!("{cause}. Give a file of Jinja, or the Jinja itself"))?,
        None => given.to_owned(),
    };
    // Such as Ollama's templates, which are in Go's language and would come out as they stand.
    if !is_jinja(&text) || !text.contains("messages") {
        return Err("this is not a Jinja chat template: it never reads `messages`".into());
    }
    // Jinja takes every line end for a newline, and a model was trained on no other.
    Ok(text.replace("\r\n", "\n"))
}

fn read_text(path: &Path) -> Result<String, String> {
    let text = fs::read_to_string(path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
