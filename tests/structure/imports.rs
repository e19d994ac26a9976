//! Which of a crate's files use items of which others. Test modules are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};

type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    children: Vec<String>,
    /// What each name that a `use` brings in stands for.
    imported: BTreeMap<String, Segments>,
    /// The modules of `use path::*`.
    globs: Vec<Segments>,
    defined: BTreeSet<String>,
    mentioned: Vec<Segments>,
}

/// By their path within the crate.
pub struct Modules(BTreeMap<Segments, Module>);

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let list = attribute.meta.require_list();
        list.is_ok_and(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

impl Module {
    fn import(&mut self, tree: &syn::UseTree, mut path: Segments) {
        let (name, alias) = match tree {
            syn::UseTree::Path(parent) => {
                path.push(parent.ident.to_string());
                return self.import(&parent.tree, path);
            }
            syn::UseTree::Group(group) => {
                return (group.items.iter()).for_each(|tree| self.import(tree, path.clone()));
            }
            syn::UseTree::Glob(_) => {
                self.mentioned.push(path.clone());
                return self.globs.push(path);
            }
            syn::UseTree::Name(plain) => (&plain.ident, None),
            syn::UseTree::Rename(renamed) => (&renamed.ident, Some(renamed.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        let alias = alias.or_else(|| path.last().cloned()).unwrap();
        self.mentioned.push(path.clone());
        self.imported.insert(alias, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &syn::Item) {
        let name = match item {
            syn::Item::Mod(module) if is_for_tests(&module.attrs) => return,
            syn::Item::Mod(module) if module.content.is_none() => {
                return self.children.push(module.ident.to_string());
            }
            syn::Item::Use(import) => return self.import(&import.tree, Vec::new()),
            syn::Item::Const(it) => Some(&it.ident),
            syn::Item::Enum(it) => Some(&it.ident),
            syn::Item::Fn(it) => Some(&it.sig.ident),
            syn::Item::Static(it) => Some(&it.ident),
            syn::Item::Struct(it) => Some(&it.ident),
            syn::Item::Trait(it) => Some(&it.ident),
            syn::Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.defined.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let segments = path.segments.iter().map(|it| it.ident.to_string());
            self.mentioned.push(segments.collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

impl Modules {
    pub fn read(root: &Path) -> Self {
        let mut modules = Self(BTreeMap::new());
        modules.add(Vec::new(), root.to_owned(), root.parent().unwrap());
        modules
    }

    fn add(&mut self, path: Segments, file: PathBuf, folder: &Path) {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap());
        for child in &module.children {
            let folder = folder.join(child);
            let files = [folder.with_extension("rs"), folder.join("mod.rs")];
            let file = files.into_iter().find(|file| file.exists()).unwrap();
            self.add(
                [&path[..], std::slice::from_ref(child)].concat(),
                file,
                &folder,
            );
        }
        self.0.insert(path, Module { file, ..module });
    }

    /// The module that `path` names or that defines its item, past any re-export. `None` for
    /// another crate's.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        let Some((first, rest)) = path.split_first() else {
            return Some(from.to_vec());
        };
        let module = self.0.get(from)?;
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(from, rest),
            "super" => self.resolve(from.split_last()?.1, rest),
            _ if module.children.contains(first) => {
                self.resolve(&[from, &path[..1]].concat(), rest)
            }
            _ if module.defined.contains(first) => Some(from.to_vec()),
            _ => match module.imported.get(first) {
                Some(target) if target[0] == *first => None,
                Some(target) => self.resolve(from, &[target, rest].concat()),
                None => module.globs.iter().find_map(|glob| {
                    let source = (glob[0] != *first).then(|| self.resolve(from, glob))??;
                    let exports = source != from && self.0[&source].defined.contains(first);
                    exports.then_some(source)
                }),
            },
        }
    }

    /// Each set of files that can all reach each other through their imports.
    pub fn circles(&self) -> BTreeSet<Vec<&Path>> {
        let reach = |start: &Segments| {
            let (mut reached, mut next) = (BTreeSet::new(), vec![start.clone()]);
            while let Some(from) = next.pop() {
                let used =
                    (self.0[&from].mentioned.iter()).filter_map(|it| self.resolve(&from, it));
                next.extend(used.filter(|to| *to != from && reached.insert(to.clone())));
            }
            reached
        };
        let reached: BTreeMap<_, _> = self.0.keys().map(|path| (path, reach(path))).collect();
        let circles = reached.iter().map(|(&start, others)| {
            let returning = others.iter().filter(|it| reached[it].contains(start));
            Vec::from_iter(returning.map(|it| &*self.0[it].file))
        });
        circles.filter(|files| !files.is_empty()).collect()
    }

    pub fn lines(&self) -> usize {
        let of_module = |module: &Module| {
            let text = fs::read_to_string(&module.file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            code.lines().count()
        };
        self.0.values().map(of_module).sum()
    }
}
