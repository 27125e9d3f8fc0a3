# Creates the directories of each user of the Olares platform, in place of Olares's own osnode-init.
# See docs/directories.md.
apiVersion: mountwright.dev/v1alpha1
kind: NodeDirectory
metadata:
  name: userdata
spec:
  allowedRoots: [/olares/userdata]
  forEach:
    statefulSets:
      selector: {matchLabels: {tier: bfl}}
      name: bfl
      namespacePrefix: user-space
  directories:
    - {underAnnotation: appcache_hostpath, path: launcher, uid: 65532, gid: 65532, mode: "0755"}
    - {underAnnotation: dbdata_hostpath, path: mdbdata, uid: 1001, gid: 1001, mode: "0755"}
    - {underAnnotation: dbdata_hostpath, path: mdbdata-config, uid: 1001, gid: 1001, mode: "0755"}
