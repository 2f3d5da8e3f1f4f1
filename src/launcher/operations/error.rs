//! The error type of the operations that combine the launcher with other layers.

use super::context::InsideRunError;
use crate::analysis::AnalysisError;
use crate::analysis::why::QueryError;
use crate::config::error::ConfigError;
use crate::launcher::error::LaunchError;
use crate::plan::PlanError;
use crate::undo::error::UndoError;

#[derive(Debug, thiserror::Error)]
pub enum OperationError {
    #[error(transparent)]
    InsideRun(#[from] InsideRunError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Analysis(#[from] AnalysisError),
    #[error(transparent)]
    Query(#[from] QueryError),
    #[error(transparent)]
    Undo(#[from] UndoError),
    /// The launcher's own error message.
    #[error("{0}")]
    CheckpointRejected(String),
    #[error("`learn` needs the broker, which reports the denials; remove --kernel-only")]
    LearnWithoutBroker,
    #[error("`request` works only inside a run that has a broker; outside one, use `sandrun grant`")]
    RequestOutsideRun,
    #[error("inside a run, `log` shows that run only, and takes neither a run id nor --list")]
    LogSelectionInsideRun,
    #[error("inside a run, `why` explains that run's policy, and takes no policy options")]
    PolicyOptionsInsideRun,
}
