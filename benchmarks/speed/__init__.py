"""What training costs on a CPU, in time and in memory."""
