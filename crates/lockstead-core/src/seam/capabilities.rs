//! What back ends differ in.

/// What a feature may need to know about a back end. It never asks which one it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether a plain integer past 32 bits stands for a BSON `Int64`, a type that its field should
    /// keep. Not so where other programs read the documents as plain JSON.
    pub has_bson_types: bool,
    /// Whether a look at storage is a request to a server that others depend on, and so should be rare.
    pub has_management_api: bool,
    /// Whether each call is a request to a server, so that it pays to share requests. Such a server
    /// may also be slow to notify of a relaxed write.
    pub has_round_trips: bool,
    /// Whether an index of one type should leave out other types' documents, as a partial index.
    pub narrows_indexes: bool,
    /// Whether a namespace takes management calls and memory, instead of coming with a first write.
    pub needs_namespaces: bool,
}

impl Default for Capabilities {
    /// Those of a database server that needs no preparation.
    fn default() -> Self {
        Self {
            has_bson_types: true,
            has_management_api: true,
            has_round_trips: true,
            narrows_indexes: false,
            needs_namespaces: false,
        }
    }
}
