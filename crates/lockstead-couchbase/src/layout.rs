//! Which bucket and scope each service has: those that it was [given](Location), or else the
//! bucket of its name and that bucket's default scope.

use std::collections::HashMap;

use lockstead_core::{CollectionName, Environment, Namespace, ServiceName, seam::Location};
use parking_lot::RwLock;

use crate::place::{DEFAULT, DEFAULT_ELSEWHERE, Place, RECORDS};

#[derive(Default)]
pub(crate) struct Layout(RwLock<HashMap<ServiceName, Location>>);

/// The scope of an environment, given the one that `main` has.
pub(crate) fn scope_name(main: Option<&str>, environment: &Environment) -> String {
    match (main.filter(|main| *main != DEFAULT), environment.tag()) {
        (None, None) => DEFAULT.to_owned(),
        (None, Some(tag)) => tag,
        (Some(main), None) => main.to_owned(),
        (Some(main), Some(tag)) => format!("{main}-{tag}"),
    }
}

/// Whether a scope is one that Lockstead made for an environment other than `main`.
pub(crate) fn is_branch_scope(scope: &str) -> bool {
    let before_hash = scope.rsplit_once('-').map_or("", |(start, _)| start);
    let slug_start = before_hash.rfind('-').map_or(0, |dash| dash + 1);
    Environment::is_tag(&scope[slug_start..])
}

/// A service's name for a bucket or scope that has none, and is not `taken`.
pub(crate) fn name_for(location: &Location, taken: impl Fn(&str) -> bool) -> Option<ServiceName> {
    let whole = [&location.bucket]
        .into_iter()
        .chain(&location.scope)
        .cloned()
        .collect::<Vec<_>>()
        .join("-");
    let plain = whole.replace(['.', '%'], "_");
    let unique =
        format!("{plain:.31}-{:.8}", blake3::hash(format!("{location:?}").as_bytes()).to_hex());
    [plain, unique].into_iter().filter(|name| !taken(name)).find_map(|name| name.parse().ok())
}

impl Layout {
    pub(crate) fn locate(&self, service: &ServiceName, location: &Location) {
        self.0.write().insert(service.clone(), location.clone());
    }

    /// Whether a name has been given to some other place.
    pub(crate) fn is_taken(&self, name: &str, by_other_than: &Location) -> bool {
        self.0
            .read()
            .iter()
            .any(|(own, location)| own.as_str() == name && location != by_other_than)
    }

    pub(crate) fn records(&self, Namespace { service, environment }: &Namespace) -> Place {
        let locations = self.0.read();
        let location = locations.get(service);
        Place {
            bucket: location.map_or(service.as_str(), |own| &own.bucket).to_owned(),
            scope: scope_name(location.and_then(|own| own.scope.as_deref()), environment),
            collection: RECORDS.to_owned(),
        }
    }

    pub(crate) fn place(&self, namespace: &Namespace, name: &CollectionName) -> Place {
        let records = self.records(namespace);
        let is_displaced = name.as_str() == DEFAULT && records.scope != DEFAULT;
        records.beside(if is_displaced { DEFAULT_ELSEWHERE } else { name.as_str() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_gets_a_scope_beside_that_of_main_which_can_be_told_from_it() {
        for main in [None, Some(DEFAULT), Some("stock-2020")] {
            assert!(!is_branch_scope(&scope_name(main, &Environment::default())));
            assert!(is_branch_scope(&scope_name(main, &"feature/x".parse().unwrap())));
        }
    }
}
