#!/bin/sh
# Stands in for every image of the Aliyun bundles, and tells by its arguments which one it is.
# A lab's container has no cgroup that would end the child.
trap 'kill $!; exit' TERM
case "$*" in
*--kubelet-registration-path=*)
    driver=$(basename "$(dirname "${2#*=}")")
    mkdir -p /var/lib/kubelet
    ln -s /registration /var/lib/kubelet/plugins_registry
    trap 'rm -f "/registration/$driver.sock"' EXIT
    rm -f "/registration/$driver.sock"
    (
        # A test holds the registration back with this file.
        while test -e /registration/.hold; do sleep 0.2; done
        exec /vendor "$driver" /none
    ) &
    ;;
--driver=*)
    test -n "$ACCESS_KEY_ID" && test -n "$ACCESS_KEY_SECRET" || exit 1
    touch /tmp/healthz
    httpd -f -p "$SERVICE_PORT" -h /tmp &
    ;;
*) sleep inf & ;;
esac
wait
