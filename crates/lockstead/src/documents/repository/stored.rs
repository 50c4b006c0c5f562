//! A value together with the document that it was read from.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use lockstead_core::{Result, Revision};

use super::{Document, codec};

/// A value as it was read, to be changed in place and [saved](super::Repository::save).
#[derive(Clone)]
pub struct Stored<T> {
    pub(super) value: T,
    pub(super) document: lockstead_core::Document,
}

impl<T: Document> Stored<T> {
    pub(super) fn read(document: lockstead_core::Document) -> Result<Self> {
        Ok(Self { value: codec::decode(&document.key, &document.body)?, document })
    }
}

impl<T> Stored<T> {
    /// The revision at which it was read or last saved.
    pub fn revision(&self) -> Revision {
        self.document.revision
    }

    /// The value alone.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Stored<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Leaves out the stored text, which may hold what `T` keeps out of logs.
impl<T: fmt::Debug> fmt::Debug for Stored<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stored").field(&self.value).field(&self.revision()).finish()
    }
}
