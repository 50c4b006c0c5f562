//! Each of the crate's modules imports only from the layers below it.

use std::{fs, path::Path};

/// From the bottom up. Modules in one layer do not import each other.
const LAYERS: &[&[&str]] = &[
    &["context", "text"],
    &["definition", "lease"],
    &["lock"],
    &["storage"],
    &["documents", "schema"],
    &["election", "workflow"],
    &["grants"],
    &["service"],
    &["store"],
    &["replica", "transfer"],
    &["monitor"],
];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// The code of a file, or of every file in a folder, without comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each path that starts at the crate's root.
fn imports(code: &str) -> Vec<&str> {
    let mut starts = Vec::new();
    for path in code.split("crate::").skip(1) {
        let Some(list) = path.strip_prefix('{') else {
            starts.push(path);
            continue;
        };
        starts.push(list);
        let mut depth = 0;
        for (place, mark) in list.char_indices() {
            match mark {
                '{' => depth += 1,
                '}' if depth == 0 => break,
                '}' => depth -= 1,
                ',' if depth == 0 => starts.push(&list[place + 1..]),
                _ => {}
            }
        }
    }
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    let names =
        starts.into_iter().filter_map(|start| start.trim_start().split(is_separator).next());
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn imports_are_found_in_paths_and_lists() {
    let code = "use crate::{a::{b, c}, d,\n}; fn f() { crate::e::g(1, h) }";
    assert_eq!(imports(code), ["a", "d", "e"]);
}

#[test]
fn no_module_imports_from_its_own_layer_or_above() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        let own = layer(module);
        assert!(own.is_some(), "`{module}` is in no layer");
        for import in imports(&code(&path)) {
            // A name that the root exports has no layer, and would hide where it is from.
            let is_below = layer(import).is_some() && layer(import) < own;
            assert!(import == module || is_below, "`{module}` imports `{import}`");
        }
    }
}
