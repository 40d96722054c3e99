//! Makes the pinned toolchains available to a test, without a network.

use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use midwatch_testkit::TestEnv;

/// Links the toolchains into the `PATH` of `test_env`, and sets their variables.
pub fn add_toolchains(test_env: &mut TestEnv) {
    let peers = PathBuf::from(env::var_os("MIDWATCH_PEERS").unwrap());
    let programs: [(&Path, &[&str]); 4] = [
        (&peers.join("toolchains/bin"), &["go", "pnpm", "python3", "uv"]),
        (&peers.join("node/bin"), &["npm"]),
        (Path::new(env!("CARGO")).parent().unwrap(), &["cargo", "rustc"]),
        (Path::new("/usr/bin"), &["cc", "git-crypt", "ld"]),
    ];
    for (directory, names) in programs {
        for name in names {
            symlink(directory.join(name), test_env.path("../bin").join(name)).unwrap();
        }
    }
    for name in ["PIP_NO_INDEX", "UV_NO_INDEX", "UV_OFFLINE"] {
        test_env.set_variable(name, "1");
    }
    for name in ["PIP_FIND_LINKS", "UV_FIND_LINKS"] {
        test_env.set_variable(name, peers.join("toolchains/wheels"));
    }
    test_env.set_variable("npm_config_offline", "true");
    test_env.set_variable("pnpm_config_offline", "true");
    // Otherwise every run compiles the standard library.
    test_env.set_variable("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go-cache"));
}
