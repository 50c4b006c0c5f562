//! A map of shared handles that does not grow with the names that callers have ever used.

use std::collections::BTreeMap;

use lockstead_core::{Error, ErrorKind, Result};

/// Up to this many handles are kept, in use or not.
const KEPT: usize = 1024;

/// The most handles in use.
const MAX_IN_USE: usize = 100_000;

/// Handles by name. It reads as a map, and forgets the idle ones as it fills.
pub(crate) struct HandleMap<K, V> {
    handles: BTreeMap<K, V>,
    /// Twice what was in use at the last look, which keeps the cost constant on average.
    prune_at: usize,
}

impl<K: Ord, V> FromIterator<(K, V)> for HandleMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(handles: I) -> Self {
        Self { handles: handles.into_iter().collect(), prune_at: KEPT }
    }
}

impl<K: Ord, V> Default for HandleMap<K, V> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<K, V> std::ops::Deref for HandleMap<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.handles
    }
}

impl<K: Ord, V> HandleMap<K, V> {
    /// Adds or replaces a handle, and returns the names of the idle ones that made room for it.
    pub(crate) fn insert(
        &mut self,
        name: K,
        handle: V,
        is_idle: impl Fn(&V) -> bool,
    ) -> Result<Vec<K>> {
        let mut forgotten = Vec::new();
        if self.handles.len() >= self.prune_at && !self.handles.contains_key(&name) {
            let idle = self.handles.extract_if(.., |_, handle| is_idle(handle));
            forgotten.extend(idle.map(|(name, _)| name));
            self.prune_at = (2 * self.handles.len()).clamp(KEPT, MAX_IN_USE);
            if self.handles.len() >= MAX_IN_USE {
                return Err(Error::new(
                    ErrorKind::Overloaded,
                    format!(
                        "a store has at most {MAX_IN_USE} services in use or declared, and a service as many collections"
                    ),
                ));
            }
        }
        self.handles.insert(name, handle);
        Ok(forgotten)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_handles_are_forgotten_and_those_in_use_are_limited() {
        let mut map = HandleMap::default();
        let is_idle = |is_in_use: &bool| !is_in_use;
        for name in 0..10 * KEPT {
            map.insert(name, name == 7, is_idle).unwrap();
            assert!(map.len() <= KEPT);
        }
        assert!(map.contains_key(&7));

        let refusal = (0..=MAX_IN_USE).find_map(|name| map.insert(name, true, is_idle).err());
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Overloaded));
        assert_eq!(map.len(), MAX_IN_USE);
    }
}
