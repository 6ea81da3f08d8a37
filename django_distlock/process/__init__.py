"""Running a job as the work of a whole process, and stopping it. supervisor.py is the centre."""
