@echo off
rem The foveal command of this checkout. The first call installs it, without torch.
setlocal
if not defined PYTHON for %%P in (py.exe) do set "PYTHON=%%~$PATH:P"
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0launch.py" foveal %*
