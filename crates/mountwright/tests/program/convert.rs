//! `convert` on what Rainbond's installer stores for a cluster on Alibaba Cloud NAS.

use serde_json::{Value, json};

use crate::mountwright;

#[test]
fn a_nas_without_keys_is_converted_and_the_unused_volume_is_skipped() {
    let output = mountwright(&[]).args(["convert", "-"]).stdin(include_str!("rainbond-nas.yaml")).output().unwrap();
    assert!(output.status.success(), "{}", output.stderr);
    let printed: Vec<Value> = serde_saphyr::from_str_multiple(&output.stdout).unwrap();
    let [secret, profile] = printed.try_into().unwrap();
    assert_eq!(secret["metadata"]["name"], profile["spec"]["driver"]["secretName"]);
    assert_eq!(
        profile["spec"]["class"]["parameters"],
        json!({"archiveOnDelete": "true", "server": "nas.example:/", "volumeAs": "subpath"})
    );
    for warning in ["(rainbondvolumerwo): spec names no storage, so it is skipped", "aliyunNas has no access keys"] {
        assert!(output.stderr.contains(warning), "{}", output.stderr);
    }
}
