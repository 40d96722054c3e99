//! A seeded mutation fuzzer on proptest, which shrinks a failure to its fewest and smallest changes.
//!
//! `MIDWATCH_FUZZ` multiplies the number of cases, and `MIDWATCH_FUZZ_SEED` sets the RNG seed.

mod mutation;

use std::cell::Cell;
use std::env;

use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::mutation::Mutation;

/// Runs a property on random mutations of valid seed inputs.
pub struct Fuzzer<'a> {
    seeds: &'a [&'a str],
    words: Vec<&'a str>,
    cases: u32,
}

impl<'a> Fuzzer<'a> {
    /// The parser must accept each of `seeds`. `words` lists tokens of its grammar, separated by
    /// `¦`.
    pub fn new(seeds: &'a [&'a str], words: &'a str) -> Self {
        Self { seeds, words: words.split('¦').collect(), cases: 1000 }
    }

    /// Sets the number of cases, for a check that is too slow for the default of 1000.
    #[must_use]
    pub fn cases(self, cases: u32) -> Self {
        Self { cases, ..self }
    }

    /// Like [`fuzz_bytes`](Self::fuzz_bytes), for a parser that takes only UTF-8.
    #[track_caller]
    pub fn fuzz_text(&self, check: impl Fn(&str) -> bool) {
        self.fuzz_bytes(|bytes| check(&String::from_utf8_lossy(bytes)));
    }

    /// Runs `check` on each seed and mutation. `check` must panic if a property fails, and
    /// otherwise return whether the parser accepted the input.
    #[track_caller]
    pub fn fuzz_bytes(&self, check: impl Fn(&[u8]) -> bool) {
        for seed in self.seeds {
            assert!(check(seed.as_bytes()), "the parser rejects the seed {seed:?}");
        }
        let cases = self.cases.saturating_mul(read_env_number("MIDWATCH_FUZZ"));
        let rng_seed = RngSeed::Fixed(read_env_number("MIDWATCH_FUZZ_SEED").into());
        let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
        let strategy = (0..self.seeds.len(), vec(Mutation::any(), 1..6));
        let accepted = Cell::new(0);
        let outcome = TestRunner::new(config).run(&strategy, |test_case| {
            accepted.set(accepted.get() + u32::from(check(&self.build_input(&test_case))));
            Ok(())
        });
        match outcome {
            Err(TestError::Fail(cause, test_case)) => {
                panic!("{cause}\non b\"{}\"", self.build_input(&test_case).escape_ascii())
            }
            Err(TestError::Abort(cause)) => panic!("{cause}"),
            Ok(()) => assert!(accepted.get() > 0, "the parser accepted no mutated input"),
        }
        println!("{cases} cases, of which {} were accepted", accepted.get());
    }

    fn build_input(&self, (seed, mutations): &(usize, Vec<Mutation>)) -> Vec<u8> {
        let mut input = self.seeds[*seed].as_bytes().to_vec();
        for mutation in mutations {
            mutation.apply(&mut input, self.seeds, &self.words);
        }
        input
    }
}

fn read_env_number(variable: &str) -> u32 {
    env::var(variable).map_or(1, |text| {
        text.parse().expect("the fuzzer's environment variables must be integers")
    })
}
