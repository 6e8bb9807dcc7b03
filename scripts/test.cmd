@echo off
rem Runs the tests. The first call installs them, with torch and transformers as oracles.
setlocal
if not defined PYTHON for %%P in (py.exe) do set "PYTHON=%%~$PATH:P"
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0launch.py" test %*
