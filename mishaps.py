import os
import signal
import time
from pathlib import Path

import psutil


class Mishap:
    def __init__(self, kind: str):
        self.kind = kind

    def on_end(self, trainer):
        if self.kind == "late" and os.environ["RANK"] == "0":
            time.sleep(1)  # the other process has finished by now
            for worker in psutil.Process().parent().children():
                worker.terminate()
            time.sleep(1)

    def on_step(self, trainer, metrics):
        if os.environ.get("RANK") == "1" and trainer.step == 2:
            if self.kind == "error":
                raise ValueError("the first cause")
            if self.kind == "stop":
                trainer.stop()
            elif self.kind == "wait":
                Path("waiting").touch()
                time.sleep(100)
            elif self.kind != "late":
                os.kill(os.getpid(), getattr(signal, self.kind))
