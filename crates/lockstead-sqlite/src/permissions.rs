//! Who may read a store's files. SQLite gives the log and its index the mode of the main file.

use std::{
    fs::{self, Metadata, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use crate::identity::Identity;

/// The mode of a new store: only its owner's.
pub(crate) const PRIVATE: u32 = 0o600;

/// Takes away from a store whatever access its source does not give. A source that is not a file
/// is taken to be closed to other users, and leaves the group to whoever chose it.
pub(crate) fn restrict(store: &Path, source: Option<&Path>) -> io::Result<()> {
    let source = source.map(fs::metadata).transpose()?;
    for part in Identity::at(store)?.parts() {
        let own = match fs::metadata(&part.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            own => own?,
        };
        let allowed = source.as_ref().map_or(0o770, |source| allowed_by(source, &own));
        if own.mode() & 0o777 & !allowed != 0 {
            fs::set_permissions(&part.path, Permissions::from_mode(own.mode() & allowed))?;
        }
    }
    Ok(())
}

/// Opens a new file to its source's group as far as the source is, and to nobody else.
pub(crate) fn inherit(new: &Path, source: &Path) -> io::Result<()> {
    let group = allowed_by(&fs::metadata(source)?, &fs::metadata(new)?) & 0o060;
    fs::set_permissions(new, Permissions::from_mode(PRIVATE | group))
}

/// The most that a copy's mode may have. To the source, another group's members are just others.
fn allowed_by(source: &Metadata, copy: &Metadata) -> u32 {
    let others = source.mode() & 0o007;
    let group = if source.gid() == copy.gid() { source.mode() & 0o070 } else { others << 3 };
    0o700 | group | others
}
