//! Deciding whether an authenticated caller may call an operation. `midwatch_auth` identifies the
//! caller, and `midwatch_a2a` guards the TCP port.

use midwatch_api::ops::Access;
use midwatch_api::{Code, Result};
use midwatch_auth::Caller;
use midwatch_runtime::operation::OperationSpec;

use crate::daemon::Daemon;

/// Fails with `Forbidden` unless the access rule of `operation` admits `caller`.
pub(crate) fn authorize(daemon: &Daemon, caller: Caller, operation: &OperationSpec) -> Result<()> {
    let OperationSpec { name, access, .. } = operation;
    let message = match (caller, access) {
        (Caller::Session(_), Access::Granted) => {
            return midwatch_runtime::tools::authorize_operation(
                &daemon.list_granted_tools(caller)?,
                name,
            );
        }
        (Caller::Operator, _) | (Caller::Session(_), Access::Anyone) => return Ok(()),
        (Caller::Session(id), Access::Operator) => {
            format!("`{name}` is for the user, and this process works for {id}")
        }
        (Caller::Unidentified, _) => "cannot tell who is calling".to_owned(),
    };
    Err(Code::Forbidden.with_message(message))
}
