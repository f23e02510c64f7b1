"""The whole jobs behind the commands: preparing data, planning and running a training, and scoring."""
