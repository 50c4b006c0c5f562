//! Writing a manifest for storage that exists.

use std::fmt::Write;

use lockstead_core::{IndexName, Result, seam::ObservedIndex};

use crate::Store;

impl Store {
    /// A manifest that declares every collection and index in the store, so that applying it changes
    /// nothing. An index of a kind that cannot be declared becomes a comment.
    pub async fn draft_manifest(&self) -> Result<String> {
        let mut text = String::new();
        for service in self.services().await? {
            for (collection, observed) in service
                .backend()
                .manage(|b| b.observe(service.namespace(), None))
                .await?
                .collections
            {
                let name = if collection.as_str().contains('.') {
                    format!("\"{collection}\"")
                } else {
                    collection.to_string()
                };
                let _ = writeln!(text, "\n[services.{}.collections.{name}]", service.name());
                let mut names = Vec::new();
                let lines: Vec<_> =
                    observed.indexes.iter().map(|index| line(index, &mut names)).collect();
                if !lines.is_empty() {
                    let _ = writeln!(text, "indexes = [\n  {}\n]", lines.join("\n  "));
                }
            }
        }
        Ok(text.trim_start().to_owned())
    }
}

fn line(index: &ObservedIndex, taken: &mut Vec<String>) -> String {
    let Some(shape) = index.shape.as_ref().filter(|shape| shape.unique_among.is_empty()) else {
        return format!(
            "# {:?} cannot be declared here, and `apply --prune` would remove it.",
            index.name
        );
    };
    let name = declarable_name(&index.name, taken);
    let fields =
        toml::Value::Array(shape.fields.iter().map(|field| field.to_string().into()).collect());
    format!(
        "{{ name = \"{name}\", fields = {fields}{} }},",
        if shape.unique { ", unique = true" } else { "" }
    )
}

/// An index is adopted by its fields, so a name that a manifest does not allow can be changed.
pub(crate) fn declarable_name(name: &str, taken: &mut Vec<String>) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let mut name: String = name.chars().take(100).map(allowed).collect();
    if name.parse::<IndexName>().is_err() || taken.contains(&name) {
        name = format!("index{}_{name}", taken.len());
    }
    taken.push(name.clone());
    name
}
