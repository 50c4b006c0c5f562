-- Format 1. docs/formats.md explains each table.

CREATE TABLE store (
    history BLOB NOT NULL
) STRICT;
INSERT INTO store VALUES (randomblob(16));

CREATE TABLE collections (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL,
    name      TEXT NOT NULL,
    UNIQUE (namespace, name)
) STRICT;

CREATE TABLE documents (
    id         INTEGER PRIMARY KEY,
    collection INTEGER NOT NULL,
    key        BLOB NOT NULL,
    key_json   TEXT NOT NULL,
    revision   INTEGER NOT NULL,
    body       TEXT NOT NULL,
    UNIQUE (collection, key)
) STRICT;

CREATE TABLE indexes (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    collection    INTEGER NOT NULL,
    name          TEXT NOT NULL,
    shape         TEXT NOT NULL,
    built_through BLOB,
    UNIQUE (collection, name)
) STRICT;

CREATE TABLE entries (
    idx      INTEGER NOT NULL,
    entry    BLOB NOT NULL,
    document INTEGER NOT NULL,
    PRIMARY KEY (idx, entry)
) STRICT, WITHOUT ROWID;

CREATE TABLE records (
    namespace TEXT NOT NULL,
    key       TEXT NOT NULL,
    version   INTEGER NOT NULL,
    value     TEXT NOT NULL,
    UNIQUE (namespace, key)
) STRICT;

CREATE TABLE journal (
    position      INTEGER PRIMARY KEY,
    bytes_through INTEGER NOT NULL,
    synced        INTEGER NOT NULL,
    notifies      INTEGER NOT NULL,
    hash          BLOB NOT NULL,
    entry         BLOB NOT NULL
) STRICT;
