# Backs up every local claim of this namespace to an S3 bucket, each night. See docs/backups.md.
apiVersion: v1
kind: Secret
metadata:
  name: offsite
  namespace: mountwright
stringData:
  # It encrypts the backups. Keep a copy outside the cluster, because nothing can be restored without it.
  RESTIC_PASSWORD: YOUR-REPOSITORY-PASSWORD
  AWS_ACCESS_KEY_ID: YOUR-ACCESS-KEY
  AWS_SECRET_ACCESS_KEY: YOUR-SECRET-KEY
---
apiVersion: mountwright.dev/v1alpha1
kind: BackupRepository
metadata:
  name: offsite
spec:
  url: s3:https://s3.example/backups
  secretName: offsite
  # Every namespace may back up to it, and restore its own backups.
  allowedNamespaces: {}
---
apiVersion: mountwright.dev/v1alpha1
kind: ProtectionSchedule
metadata:
  name: nightly
spec:
  claimSelector: {}
  # In UTC.
  schedule: "0 2 * * *"
  backups:
    repository: offsite
    keep: {daily: 7, weekly: 4, monthly: 6}
