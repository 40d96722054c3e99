//! Budgets of turns and cost.
//!
//! An [`Account`] is one limit with what was spent and reserved against it, and does no I/O. Every
//! loop that spends turns asks an account first. The [`ledger`] records each turn's usage.

mod account;
pub mod ledger;

pub use account::Account;
