"""`exec_command` and `write_stdin`.

host ── supervisor      one for each session; outside the confinement, and ends all below it
          └─ spawner    confines itself, so that a session's commands can signal each other
               └─ reaper    one for each command; inherits whatever the shell leaves behind
                    └─ shell

`boot`, `supervisor`, `policy`, `mounts` and `landlock` run in those processes, which have the
standard library alone.
"""
