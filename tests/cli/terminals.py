import os
import pty
import subprocess

from support import CODEMODE


def on_a_terminal(arguments, cwd, answers):
    """Type an answer to each question. Give what the terminal showed, and standard output."""
    screen, terminal = pty.openpty()

    def take_terminal():
        output = os.dup(1)
        os.login_tty(terminal)
        os.dup2(output, 1)

    options = {"cwd": cwd, "stdout": subprocess.PIPE, "text": True, "preexec_fn": take_terminal}
    with subprocess.Popen([CODEMODE, *arguments], **options) as process:
        os.close(terminal)
        try:
            shown = b""
            for count, answer in enumerate(answers, start=1):
                while shown.count(b"[y/N]") < count:
                    shown += os.read(screen, 4096)
                os.write(screen, f"{answer}\n".encode())
            return shown.decode(), process.communicate(timeout=20)[0]
        finally:
            process.kill()
            os.close(screen)
