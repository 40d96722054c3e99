#!/usr/bin/env bash
# This script runs again from the top whenever the run continues, and each finished step gives its
# recorded result. So do all that has an effect, or can change, in a step.
set -euo pipefail

files=$(midwatch step run --retry-safe files 'ls')
description=$(midwatch step agent describe "Describe a directory with these files in one sentence: $files")
answer=$(midwatch step ask accept "Is this right? $description" --option yes --option no)
midwatch step require 'the description was accepted' test "$answer" = yes
