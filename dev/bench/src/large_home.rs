//! Times every command, route, tool and page, in a nearly empty home and in a large home.

mod all_endpoints;
mod pages;
mod populate;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use midwatch_testkit::TestEnv;

use self::populate::HomeSize;
use crate::measure::{self, capture_output, measure_median, measure_time};
use crate::report::{self, Measurement, print_measurement, print_with_limit};

/// The latency target for the first page of any stored list.
const READ_LIMIT: Duration = Duration::from_millis(20);

/// Measures both homes and prints the times side by side.
pub fn run() {
    let measure_home = |size| {
        let test_env = populate::create_home(size);
        let (steps, pages) =
            (all_endpoints::measure_endpoints(&test_env), pages::measure_page_loads(&test_env));
        (steps.into_iter().chain(pages).collect::<Vec<_>>(), test_env)
    };
    let (empty, _) = measure_home(HomeSize::Empty);
    let (large, test_env) = measure_home(HomeSize::Large);

    pages::measure_chunk_latency(&test_env);
    measure_stalled_reader(&test_env);
    measure_daemon_start(&test_env);
    report::print_table_header(&["Step", "Empty home", "Crowded home", "Target"]);
    for (empty, Timing { label, limit, elapsed }) in empty.into_iter().zip(large) {
        report::print_pair(&label, [empty.elapsed, elapsed], limit);
    }
}

struct Timing {
    label: String,
    limit: Option<Duration>,
    elapsed: Duration,
}

fn measure_stalled_reader(test_env: &TestEnv) {
    let flood = format!("{{ stream = {{ chunks = 50000, text = '{}' }} }}", "x".repeat(100));
    test_env.write_file("../flood.toml", format!("[[reply]]\nsteps = [{flood}]"));
    let id =
        test_env.run_shell("midwatch run go --script ../flood.toml --detach").trim().to_owned();
    let mut flood = test_env.build_command("midwatch", &["send", &id, "again"]);
    let baseline = measure::measure_command(7, &mut flood);
    let mut stalled = UnixStream::connect(test_env.path("../home/run/daemon.sock")).unwrap();
    write!(stalled, "GET /v1/session.watch?session={id} HTTP/1.0\r\n\r\n").unwrap();
    let ratio = measure::measure_command(7, &mut flood).div_duration_f64(baseline);
    print_measurement(
        "A turn of 5 MB with a stalled reader, against one without",
        Measurement::ratio(ratio),
    );
}

fn measure_daemon_start(test_env: &TestEnv) {
    let elapsed = measure_median(9, || {
        capture_output(&mut test_env.build_command("midwatch", &["daemon", "stop"]));
        measure_time(|| capture_output(&mut test_env.build_command("midwatch", &["task", "ls"])))
    });
    print_with_limit(
        "The daemon's start, with a first `task ls`",
        elapsed,
        Duration::from_millis(100),
    );
}
