"""`exec_command` and `write_stdin`.

host ── supervisor      one for each session; outside the confinement, and ends all below it
          └─ spawner    one for each policy; confines itself, and so all that it starts
               └─ reaper    one for each command; inherits whatever the shell leaves behind
                    └─ shell

Where the system allows, the supervisor is the first process of a PID namespace, so a session's
commands see each other and nothing else.

`boot`, `supervisor`, `tree`, `policy`, `mounts` and `landlock` run in those processes, which have
the standard library alone.
"""
