"""Prints this interpreter's layout as the JSON form of `Interpreter` in interpreter.rs."""

import json
import os
import site
import sys
import sysconfig

site_directories = site.getsitepackages()
script_directories = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
if site.ENABLE_USER_SITE:
    site_directories.append(site.getusersitepackages())
    script_directories.insert(0, os.path.join(site.getuserbase(), "bin"))
site_directories = [os.path.abspath(path) for path in site_directories]

layout = {
    "executable": sys.executable,
    "base_executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": sys.version_info[:3],
    "relative_site_directory": os.path.relpath(
        sysconfig.get_path("purelib", "posix_prefix", {"base": "/base"}), "/base"
    ),
    "site_directories": [path for path in sys.path if path in site_directories],
    "script_directories": list(dict.fromkeys(script_directories)),
}
print("\n" + json.dumps(layout))
