@echo off
rem Runs the benchmark that is named first, or speed. See docs/performance.md.
setlocal
if not defined PYTHON for %%P in (py.exe) do set "PYTHON=%%~$PATH:P"
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0launch.py" benchmark %*
