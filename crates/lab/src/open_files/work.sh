#!/bin/busybox sh
# shellcheck shell=bash
# The jobs, after tree.sh. Each works in /data/jobs until the file /notes/stop exists, or until its first error.

goes_on() {
    [ ! -e /notes/stop ]
}

# A job's notes have one byte for each step that has succeeded.
count_step() {
    printf . >> "/notes/$1"
}

# It rests once in each tree, with a file half done.
slow_tar() {
    /tar --checkpoint=40 --checkpoint-action=sleep=1 "$@"
}

extract() {
    round=0
    while goes_on; do
        round=$((round + 1))
        mkdir "tree-$round"
        slow_tar --extract --no-same-owner --file=/tmp/tree.tar --directory="tree-$round"
        count_step extract
    done
}

# It names only the files, because a bucket does not keep the empty directories.
archive() {
    mkdir source
    /tar --extract --no-same-owner --file=/tmp/tree.tar --directory=source
    round=0
    while goes_on; do
        round=$((round + 1))
        # The status 1 says that a file's time changed while tar read it, as happens on rclone even with no front
        # and no crash. A failed call gives 2.
        slow_tar --create --file="archive-$round.tar" --directory=source --files-from=/tmp/files \
            --warning=no-file-changed || [ $? = 1 ]
        count_step archive
    done
}

# Gives sqlite the statements $1, and fails unless it answers $2.
expect() {
    echo "$1"
    read -r answer
    [ "$answer" = "$2" ] || { echo "sqlite answered '$answer' and not '$2' to: $1" >&2; return 1; }
}

transactions() {
    expect "PRAGMA cache_size = 4; CREATE TABLE entries (id INTEGER PRIMARY KEY, body TEXT UNIQUE);
        CREATE TABLE total (sum INTEGER); INSERT INTO total VALUES (0); SELECT count(*) FROM entries;" 0
    row=0
    while goes_on; do
        row=$((row + 1))
        expect "BEGIN; INSERT INTO entries VALUES ($row, hex(randomblob(300))); UPDATE total SET sum = sum + $row; COMMIT;
            SELECT count(*) FROM entries;" "$row"
        count_step sqlite
        usleep 50000
    done
    expect "PRAGMA integrity_check;" ok
}

sqlite() {
    mkfifo /tmp/answers
    # shellcheck disable=SC2094 # It is a pipe.
    transactions < /tmp/answers | /sqlite3 -bail -batch -init /dev/null database > /tmp/answers
}

logger() {
    /open_files log /notes/stop /notes/logger
}

run() {
    (set -eo pipefail; "$1") 2>> /notes/errors
    status=$?
    [ "$status" = 0 ] || echo "$1 ended with status $status" >> /notes/errors
    echo "$1" >> /notes/ended
}

trap exit TERM
make_tree /tmp/tree
/tar --create --file=/tmp/tree.tar --directory=/tmp/tree .
(cd /tmp/tree && find . -type f) > /tmp/files
(cd /notes && touch errors ended extract archive sqlite logger)
mkdir /data/jobs && cd /data/jobs || exit
for job in extract archive sqlite logger; do
    run "$job" &
done
sleep inf &
wait
