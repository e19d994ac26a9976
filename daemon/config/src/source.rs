//! Which files and variables make up the config.

use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use berth_api::folders::Folders;
use nix::unistd::{AccessFlags, access, geteuid};

use super::ConfigError;
use super::layers::{Layers, VARIABLE_PREFIX};

#[derive(Clone, Debug)]
pub struct Source {
    /// The main file, and the folders to use where the config names none.
    pub(super) folders: Folders,
    /// Only a default file that was absent from the start may be missing.
    pub(super) required: bool,
    pub(super) home: Option<PathBuf>,
    pub(super) variables: Vec<(String, String)>,
}

impl Source {
    /// The config of this process, given its `--config`.
    pub fn find(given: Option<&Path>) -> Self {
        let system = Folders::system();
        let is_service = geteuid().is_root() || access(&system.run_dir, AccessFlags::W_OK).is_ok();
        let user = Folders::user(env::var_os).filter(|_| !is_service);
        let mut folders = choose_folders(given, system, user);
        folders.config_file = path::absolute(&folders.config_file).unwrap_or(folders.config_file);

        let mut variables: Vec<_> = env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, value)| sets_a_key(name) && !value.is_empty())
            .collect();
        variables.sort();
        // `ctl` reads this one too, from the folder that it runs in.
        for (_, value) in variables
            .iter_mut()
            .filter(|(name, _)| name == "BERTH_RUN_DIR")
        {
            if let Ok(absolute) = path::absolute(&value) {
                *value = absolute.to_string_lossy().into_owned();
            }
        }
        Self {
            required: given.is_some() || folders.config_file.exists(),
            folders,
            home: env::home_dir(),
            variables,
        }
    }

    pub fn file(&self) -> &Path {
        &self.folders.config_file
    }

    pub fn folder(&self) -> &Path {
        self.file().parent().unwrap_or(Path::new("/"))
    }

    pub fn drop_in_folder(&self) -> PathBuf {
        self.folder().join("conf.d")
    }

    /// The files to read, in order.
    pub fn files(&self) -> Result<Vec<PathBuf>, ConfigError> {
        let folder = self.drop_in_folder();
        let mut files = match fs::read_dir(&folder) {
            Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(error),
        }
        .map_err(|error| unreadable(&folder, &error))?;
        files.retain(|file| is_drop_in(file));
        files.sort();
        if self.required || self.file().exists() {
            files.insert(0, self.file().into());
        }
        Ok(files)
    }

    pub(crate) fn layers(&self) -> Result<Layers, ConfigError> {
        let mut layers = Layers::default();
        for file in self.files()? {
            let text = fs::read_to_string(&file).map_err(|error| unreadable(&file, &error))?;
            layers = layers.with_file(file, &text)?;
        }
        for (name, value) in &self.variables {
            layers = layers.with_variable(name, value);
        }
        Ok(layers)
    }

    /// A path from the config, as an absolute one.
    pub(super) fn resolve(&self, path: &Path) -> PathBuf {
        let expanded = match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder().join(path),
        };
        expanded.components().collect()
    }
}

/// Editors keep their lock and swap files under hidden names.
pub fn is_drop_in(file: &Path) -> bool {
    let is_hidden = file
        .file_name()
        .is_none_or(|name| name.as_encoded_bytes()[0] == b'.');
    !is_hidden && file.extension().is_some_and(|end| end == "toml")
}

/// An ordinary user gets their own folders, except with the system's config.
fn choose_folders(given: Option<&Path>, system: Folders, user: Option<Folders>) -> Folders {
    match (given, user) {
        (Some(file), user) => Folders {
            config_file: file.into(),
            ..user
                .filter(|_| file != system.config_file)
                .unwrap_or(system)
        },
        (None, Some(user)) if user.config_file.exists() || !system.config_file.exists() => user,
        (None, _) => system,
    }
}

/// `BERTH_LOG` is an option of the command line, and `BERTH_TEST_*` belong to the tests.
fn sets_a_key(variable: &str) -> bool {
    let key = variable.strip_prefix(VARIABLE_PREFIX);
    key.is_some_and(|key| key != "LOG" && !key.starts_with("TEST_"))
}

fn unreadable(path: &Path, error: &std::io::Error) -> ConfigError {
    ConfigError(format!("cannot read {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ordinary_user_gets_their_own_folders_except_with_the_systems_config() {
        let root = tempfile::tempdir().unwrap();
        let system = Folders {
            config_file: root.path().join("etc.toml"),
            ..Folders::system()
        };
        let user = Folders::user(|name| match name {
            "HOME" => Some(root.path().into()),
            "XDG_RUNTIME_DIR" => Some("/run/user/1000".into()),
            _ => Some("".into()),
        });
        let choose = |given: Option<&Path>| choose_folders(given, system.clone(), user.clone());
        assert_eq!(choose(None).run_dir, Path::new("/run/user/1000/berth"));
        assert_eq!(
            choose(None).state_dir,
            root.path().join(".local/state/berth")
        );

        fs::write(&system.config_file, "").unwrap();
        assert_eq!(choose(None), system);
        assert_eq!(choose(Some(&system.config_file)), system);
        assert_ne!(choose(Some(Path::new("mine.toml"))).run_dir, system.run_dir);

        fs::create_dir_all(root.path().join(".config/berth")).unwrap();
        fs::write(root.path().join(".config/berth/berth.toml"), "").unwrap();
        assert_eq!(Some(choose(None)), user);
    }
}
