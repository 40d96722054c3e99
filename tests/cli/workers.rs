//! Worker tests. The contract tests run on every backend; `tests/containers/run` runs those that
//! need a container engine.

mod a2a_client;
mod a2a_endpoint;
mod backend_env;
mod containers;
mod contract;
mod controller;
mod file_sync;
mod mock_engines;
mod run_commands;
mod sandbox;
mod tasks;

/// Generates one test per listed backend for each listed function, which takes a `&BackendEnv`.
macro_rules! on_backends {
    ($backends:tt: $($test:ident),* $(,)?) => {$(
        crate::workers::on_backends!(@each $test $backends);
    )*};
    (@each $test:ident [$($backend:ident),*]) => {
        mod $test {
            $(crate::workers::on_backends!(@one $test $backend);)*
        }
    };
    (@one $test:ident local) => {
        #[test]
        fn local() {
            super::$test(&crate::workers::backend_env::BackendEnv::new("local"));
        }
    };
    (@one $test:ident $backend:ident) => {
        #[test]
        #[ignore = "needs a container engine; use tests/containers/run"]
        fn $backend() {
            super::$test(&crate::workers::backend_env::BackendEnv::new(stringify!($backend)));
        }
    };
}
use on_backends;
