"""From a schedule to machine code, behind one interface."""
