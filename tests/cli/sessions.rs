//! Sessions: their turns, checks, permissions, agents and output.

mod acp;
mod agent_files;
mod awaiting;
mod checks;
mod faulty_agents;
mod lifecycle;
mod limits;
mod permissions;
mod terminal;
mod unattended;
