#!/bin/sh
# The jobs' judge, after tree.sh. It fails unless the directory $1 has exactly what these steps have made.

set -eu
jobs=$1 trees=$2 archives=$3 rows=$4 lines=$5 keeps_empty_directories=$6
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
# A failed command's error shows only this stream.
exec >&2

fail() {
    echo "$1"
    exit 1
}

sums() {
    (cd "$1" && find . -type f -exec md5sum {} + | sort -k2)
}

make_tree "$scratch/tree"
sums "$scratch/tree" > "$scratch/sums"

for tree in source $(seq -f 'tree-%.0f' "$trees"); do
    sums "$jobs/$tree" | diff "$scratch/sums" - || fail "$tree has the wrong files"
    if [ "$keeps_empty_directories" = true ]; then
        diff -r "$scratch/tree" "$jobs/$tree" || fail "$tree has the wrong directories"
    fi
done

for archive in $(seq -f 'archive-%.0f.tar' "$archives"); do
    mkdir "$scratch/unpacked"
    tar --extract --file="$jobs/$archive" --directory="$scratch/unpacked" || fail "$archive is damaged"
    sums "$scratch/unpacked" | diff "$scratch/sums" - || fail "$archive has the wrong files"
    rm -rf --one-file-system "$scratch/unpacked"
done

cp "$jobs/database" "$scratch"
found=$(sqlite3 -batch -init /dev/null "$scratch/database" \
    'PRAGMA integrity_check; SELECT count(*), sum(id) = (SELECT sum FROM total) FROM entries' | xargs)
[ "$found" = "ok $rows|1" ] || fail "the database should have $rows rows, and says: $found"

seq "$lines" | cmp - "$jobs/lines" || fail "the log does not have the lines 1 to $lines"

# Such as a journal that has come back, or a file that was hidden while it was open.
{ seq -f 'tree-%.0f' "$trees"; seq -f 'archive-%.0f.tar' "$archives"; printf '%s\n' source database lines; } |
    sort > "$scratch/names"
find "$jobs" -mindepth 1 -maxdepth 1 -printf '%f\n' | sort | diff "$scratch/names" - || fail "there are other files"
