# shellcheck shell=bash
# How a sweep file is read, by sweep.sh and by `hvdtrain submit`.

# The file as plain lines, however an editor has saved it.
plain_text() {
    case $(od -An -tx1 -N2 <"$1") in
    ' ff fe' | ' fe ff') iconv -f UTF-16 -t UTF-8 ;;
    *) cat ;;
    esac <"$1" | LC_ALL=C sed -E -e 's/\xef\xbb\xbf|\xe2\x80\x8b|\r$|\x1a//g' -e 's/\xc2\xa0/ /g' -e 's/\r/\n/g'
}

# A line for each run. As in a shell, a # begins a comment at the start of a word, outside quotes.
runs_of() {
    local piece=$'([^[:space:]#"\'\\\\]|\\\\.|"[^"]*"|\'[^\']*\')'
    plain_text "$1" |
        LC_ALL=C sed -E -e '/^\s*#/d' -e "s/^((\s*$piece#*)*)\s+#.*/\1/" |
        LC_ALL=C sed -E -e ':join' -e '/\\\s*$/ { $!N; s/\\\s*(\n|$)/ /; b join; }' -e '/^\s*$/d'
}

# The words of one such line, each ended by a NUL. xargs reads quotes as a shell does, and expands nothing.
words_of() { xargs printf '%s\0' <<<"$1"; }
