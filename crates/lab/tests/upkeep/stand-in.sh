#!/bin/sh
# Stands in for every image of the Aliyun bundles, and tells by its arguments which one it is.
trap exit TERM
case "$*" in
*--kubelet-registration-path=*)
    driver=$(basename "$(dirname "${2#*=}")")
    mkdir -p /var/lib/kubelet
    ln -s /registration /var/lib/kubelet/plugins_registry
    trap 'rm -f "/registration/$driver.sock"' EXIT
    rm -f "/registration/$driver.sock"
    /vendor "$driver" /none &
    ;;
--driver=*)
    test -n "$ACCESS_KEY_ID" && test -n "$ACCESS_KEY_SECRET" || exit 1
    touch /tmp/healthz
    httpd -f -p "$SERVICE_PORT" -h /tmp &
    ;;
*) sleep inf & ;;
esac
wait
