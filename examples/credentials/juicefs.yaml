# Gives each new credential to a JuiceFS volume. Name this CronJob in the `after` list of a
# CredentialRotation. Running JuiceFS clients pick up the new credential within a minute.
#
# `juicefs config` ignores access keys in its environment, and still exits with status 0. So the keys must
# be arguments, and the node's process list shows them while the command runs. The Redis password is
# passed in the environment, and does not show there.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: juicefs-config
  namespace: mountwright
spec:
  suspend: true
  schedule: "@yearly"
  jobTemplate:
    spec:
      activeDeadlineSeconds: 300
      template:
        spec:
          restartPolicy: Never
          # Run on the node that runs Redis.
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
          tolerations: [{operator: Exists}]
          hostNetwork: true
          containers:
            - name: config
              image: docker.io/juicedata/mount:ce-v1.3.0
              envFrom: [{secretRef: {name: olares-keys}}]
              volumeMounts: [{name: redis, mountPath: /etc/redis.conf, readOnly: true}]
              command:
                - sh
                - -ec
                - |
                  # The first word after the last such directive, less its quotes.
                  setting() {
                    tr -d '\r' < /etc/redis.conf | sed -nE "s/^\s*$1\s+(\"([^\"]*)\"|'([^']*)'|(\S+)).*/\2\3\4/p" | tail -n 1
                  }
                  host=`setting bind` port=`setting port` password=`setting requirepass`
                  : "${host:?redis.conf has no bind}" "${password:?redis.conf has no requirepass}"
                  META_PASSWORD=$password exec juicefs config "redis://$host:${port:-6379}/1" --no-agent --yes \
                    --access-key "$AWS_ACCESS_KEY_ID" --secret-key "$AWS_SECRET_ACCESS_KEY" \
                    --session-token "$AWS_SESSION_TOKEN"
          volumes:
            - name: redis
              hostPath: {path: /olares/data/redis/etc/redis.conf, type: File}
