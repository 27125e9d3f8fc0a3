#!/bin/sh
# The tree that tar works on. The jobs and their judge each make their own copy.

# Makes 12 files of 600 KB in all, and 6 empty directories, in the directory $1.
make_tree() {
    for part in 1 2 3; do
        mkdir -p "$1/$part/empty" "$1/$part/nested/empty"
        : > "$1/$part/nothing"
        echo "$part" > "$1/$part/short"
        seq "${part}000" "${part}999" > "$1/$part/nested/page"
        seq "${part}00000" "${part}28000" > "$1/$part/long"
    done
}
