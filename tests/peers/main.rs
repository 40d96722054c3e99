//! The real agent programs, against a scripted model. Run this through `tests/peers/run`.

mod coordinator;
mod dashboard;
mod end_to_end;
mod evidence;
mod faults;
mod fixture;
mod github;
mod heartbeats;
mod manual;
mod openapi;
mod projects;
mod provider_failures;
mod pull_requests;
mod reviewer;
mod sessions;
mod toolchains;
mod workers;
mod workflows;
mod yield_skills;
