//! Tests of torn writes, partial lines, locking and binary search.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Journal, Reader};

type Record = (usize, String);

fn read_remaining(reader: &mut Reader) -> Vec<Record> {
    std::iter::from_fn(|| reader.next_record().unwrap()).collect()
}

fn write_records(path: &Path, lengths: &[usize]) -> Vec<Record> {
    let records: Vec<_> = lengths.iter().map(|&length| "é".repeat(length)).enumerate().collect();
    Journal::open(path).unwrap().append(&records).unwrap();
    records
}

#[test]
fn truncated_log_keeps_complete_records_and_saves_torn_line() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    let records = write_records(&path, &[3, 0, 300]);
    let content = fs::read(&path).unwrap();
    for length in 0..=content.len() {
        let path = directory.path().join(length.to_string());
        fs::write(&path, &content[..length]).unwrap();
        let added = (9, "new".to_owned());
        Journal::open(&path).unwrap().append(std::slice::from_ref(&added)).unwrap();

        let complete_count = content[..length].split(|&byte| byte == b']').count() - 1;
        let expected = [&records[..complete_count], &[added]].concat();
        assert_eq!(
            read_remaining(&mut Reader::open(&path).unwrap()),
            expected,
            "truncated at {length}"
        );
        let torn = fs::read(path.with_added_extension("torn")).unwrap_or_default();
        let last_line = content[..length].rsplit(|&byte| byte == b'\n').next().unwrap();
        let expected = if last_line.ends_with(b"]") { &[] } else { last_line };
        assert_eq!(torn.trim_ascii_end(), expected, "truncated at {length}");
    }
}

#[test]
fn reader_skips_partial_line_until_it_is_complete() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    fs::write(&path, "[0,\"a\"]\n[1,").unwrap();
    let mut reader = Reader::open(&path).unwrap();
    assert_eq!(read_remaining(&mut reader), [(0, "a".into())]);
    fs::write(&path, "[0,\"a\"]\n[1,\"b\"]\n").unwrap();
    assert_eq!(read_remaining(&mut reader), [(1, "b".into())]);
}

#[test]
fn second_writer_fails_with_would_block() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    let first = Journal::open(&path).unwrap();
    assert_eq!(Journal::open(&path).unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(first);
    Journal::open(&path).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn binary_search_matches_linear_scan(
        lengths in prop::collection::vec(0..200usize, 0..30),
        first in 0..32usize,
    ) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let records = write_records(&path, &lengths);
        let mut reader = Reader::open(&path).unwrap();
        reader.skip_while(|record: &Record| record.0 < first).unwrap();
        prop_assert_eq!(read_remaining(&mut reader), &records[first.min(records.len())..]);
    }
}
