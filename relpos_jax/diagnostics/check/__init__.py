"""`relpos check`: is this installation right, and how fast is it, on the devices at hand?"""
