"""One public function for each command, and the results that they return."""
