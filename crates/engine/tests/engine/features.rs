//! What mkfs makes must mount on Linux 5.12, however new mkfs is. A cluster's test holds XFS to that, with the image's mkfs.

use std::{fs, os::unix::fs::FileExt};

use lab::isolated;

use crate::{Rig, sh};

/// Where a superblock has a word of feature bits, and those that may be set. From fs/ext4/ext4.h.
const EXT4: [(&str, u64, u32); 3] = [
    // has_journal, ext_attr, resize_inode, dir_index
    ("compat", 1024 + 0x5c, 0x4 | 0x8 | 0x10 | 0x20),
    // filetype, needs_recovery, extent, 64bit, flex_bg
    ("incompat", 1024 + 0x60, 0x2 | 0x4 | 0x40 | 0x80 | 0x200),
    // sparse_super, large_file, huge_file, dir_nlink, extra_isize, metadata_csum
    ("ro_compat", 1024 + 0x64, 0x1 | 0x2 | 0x8 | 0x20 | 0x40 | 0x400),
];

/// What e2fsprogs 1.47 has by default, except in Debian 12.
const NEWER_DEFAULTS: &str = "[defaults]
base_features = sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr
[fs_types]
ext4 = {
features = has_journal,extent,huge_file,flex_bg,metadata_csum,metadata_csum_seed,64bit,dir_nlink,extra_isize,orphan_file
}
";

#[test]
fn new_ext4_has_only_features_that_old_kernels_and_tools_know() {
    isolated(|dir| {
        fs::write(dir.join("mke2fs.conf"), NEWER_DEFAULTS).unwrap();
        sh(&format!("mount --bind {}/mke2fs.conf /etc/mke2fs.conf", dir.display()));
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 300).unwrap();
        let image = fs::File::open(rig.file("a.img")).unwrap();
        for (name, offset, allowed) in EXT4 {
            let mut bytes = [0; 4];
            image.read_exact_at(&mut bytes, offset).unwrap();
            let unknown = u32::from_le_bytes(bytes) & !allowed;
            assert!(unknown == 0, "it has the {name} features {unknown:#x}");
        }
    });
}
