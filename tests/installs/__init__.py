"""Installing the project as users do, and running its main job there."""
