#!/bin/sh
# get-java.sh VENV: make sure that there is a Java for Spark, or say in one line how to get one.
check() { "$1/bin/python" "$(dirname "$0")/../jobs/_io/java.py"; }

check "$1" 2>/dev/null && exit
"$(dirname "$0")/conda-install.sh" "$1/java" openjdk=17 && check "$1" 2>/dev/null && exit
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing Java with apt-get"
    apt-get update -qq && apt-get install -qq -y default-jre-headless >/dev/null
fi
check "$1"
