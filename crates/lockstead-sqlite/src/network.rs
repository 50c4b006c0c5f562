//! Refusing a network file system. SQLite's processes share the log's index as memory and exclude
//! each other with locks, and neither holds between machines.

use std::path::Path;

use lockstead_core::{Error, Result};

/// The kernel's numbers for them, from `statfs(2)` and the drivers' sources.
const NETWORK_TYPES: [(u32, &str); 11] = [
    (0x6969, "NFS"),
    (0x517b, "SMB"),
    (0xfe53_4d42, "SMB"),
    (0xff53_4d42, "CIFS"),
    (0x5346_414f, "AFS"),
    (0x6b41_4653, "AFS"),
    (0x00c3_6400, "CephFS"),
    (0x0bd0_0bd0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x0116_1970, "GFS2"),
    (0x7461_636f, "OCFS2"),
];

/// Many FUSE file systems are local, so these go by their names.
const FUSE: u32 = 0x6573_5546;
const NETWORK_FUSE_NAMES: [&str; 10] = [
    "blobfuse",
    "ceph",
    "gcsfuse",
    "glusterfs",
    "goofys",
    "gvfsd",
    "juicefs",
    "rclone",
    "s3fs",
    "sshfs",
];

/// Refuses a store whose file is, or would be, on a network file system.
pub(crate) fn check(path: &Path) -> Result<()> {
    let examine = |place: &Path| {
        let kind = nix::sys::statfs::statfs(place).ok()?.filesystem_type().0 as u32;
        Some((kind, place.canonicalize().ok()?))
    };
    let name = match path.ancestors().find_map(examine) {
        Some((FUSE, place)) => {
            let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap_or_default();
            network_fuse(&mounts, &place)
        }
        Some((kind, _)) => {
            NETWORK_TYPES.iter().find(|(own, _)| *own == kind).map(|(_, name)| *name)
        }
        None => None,
    };
    name.map_or(Ok(()), |name| {
        Err(Error::invalid(format!(
            "{} is on a network file system ({name}), where locks and commits are not safe; use a local disk, and a replica or a backup for other machines",
            path.display()
        )))
    })
}

/// The name of the file system that holds `place`, if it is one of the known FUSE ones.
fn network_fuse(mounts: &str, place: &Path) -> Option<&'static str> {
    let holding = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let point = fields.next()?.replace("\\040", " ");
        place.starts_with(&point).then_some((point.len(), fields.next()?))
    });
    let (_, kind) = holding.max_by_key(|(depth, _)| *depth)?;
    let subtype = kind.strip_prefix("fuse.")?;
    NETWORK_FUSE_NAMES.into_iter().find(|name| subtype.starts_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides() {
        let mounts = "/dev/vda / ext4 rw 0 0
ada@host:/ /mnt/far\\040away fuse.sshfs rw 0 0
overlay /mnt/far\\040away/near fuse.fuse-overlayfs rw 0 0";
        let name = |place: &str| network_fuse(mounts, Path::new(place));
        assert_eq!(name("/mnt/far away/data"), Some("sshfs"));
        assert_eq!(name("/mnt/far away/near/data"), None);
        assert_eq!(name("/mnt/far awayer"), None);
    }
}
