//! Files and paths as people write them.

/// A path's names, without those that lead nowhere.
pub fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !["", "."].contains(part)).collect()
}

/// Reads UTF-16 with a byte order mark, as Windows saves it, and anything else as UTF-8.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf_16_reads_like_utf_8() {
        assert_eq!([&b"\xff\xfe{\0}\0"[..], b"\xfe\xff\0{\0}", b"\xef\xbb\xbf{}"].map(decode), ["\u{feff}{}"; 3]);
    }
}
