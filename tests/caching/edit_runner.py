"""Run the program in the working folder, and tell whether its cached function's body ran."""

import re
import sys
import threading
from pathlib import Path


def run(call):
    sys.path.insert(0, str(Path.cwd()))
    sys.dont_write_bytecode = True
    import main

    body = re.search(r"@CACHE\n.*?def (\w+)", Path("main.py").read_text(), re.DOTALL)[1]
    ran = []

    def watch(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_name == body and code.co_filename == main.__file__:
            ran.append(True)

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        return repr(eval(call, vars(main))), bool(ran)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


if __name__ == "__main__":
    print(repr(run(sys.argv[1])))
